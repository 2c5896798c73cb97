import numpy as np
import pytest
from annotated import HEIGHT, WIDTH, quarter_turn, samples, stems, write
from hypothesis import given
from hypothesis import strategies as st

from hvexport import InputError
from hvexport.data.annotations import upright_size
from hvexport.runtime.tasks.preprocessing import decode_image

LINES = "\ufeff1 0.5 0.5 0.2 0.5\r\n\r\n0 0.1 0.1 0.5 0.2 0.3 0.9\r\n"


def dataset(root, text=LINES, images="images", labels="labels"):
    write(root / images / "a.1.JPG")
    write(root / images / "empty.png")
    write(root / labels / "a.1.txt", text)
    return root / images


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("images", "labels"),
        ("Images/val", "Labels/val"),
        ("valid/images", "valid/labels"),
        ("obj_train_data", "obj_train_data"),
    ],
)
def test_layouts(tmp_path, images, labels):
    folder = dataset(tmp_path, LINES, images, labels)
    listed = write(tmp_path / "val.txt", f"{images}/a.1.JPG\n{images}/empty.png")
    for source in (folder, tmp_path, listed):
        found = samples(source)
        first, second = found.true_boxes(2, None)
        np.testing.assert_allclose(first.boxes, [[12, 5, 18, 15], [3, 2, 15, 18]])
        assert first.labels.tolist() == [1, 0] and not first.is_crowd.any()
        assert second.boxes.shape == (0, 4) and stems(found) == ["a.1", "empty"]
        assert found[::-1].label_sets(2, None).tolist() == [[0, 0], [1, 1]]
        assert found.true_masks(2, None, 255) is None


def test_a_linked_folder_has_its_labels_beside_the_link(tmp_path, monkeypatch):
    dataset(tmp_path, images="store/originals", labels="set/labels")
    (tmp_path / "set/images").symlink_to(tmp_path / "store/originals")
    monkeypatch.chdir(tmp_path / "set/labels")
    assert len(samples("../images").true_boxes(None, None)[0].boxes) == 2


def test_captions_are_not_labels(tmp_path):
    assert samples(dataset(tmp_path, "2 cats on a sofa", ".", ".")).true_boxes(2, None) is None


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("labels/classes.txt", "no\nyes\n"),
        ("data.yaml", "nc: 2\nnames: [no, yes]"),
        ("dataset.yml", "names:\n  1: yes\n  0: no"),
    ],
)
def test_classes_are_matched_by_name(tmp_path, file, text):
    write(tmp_path / file, text)
    found = samples(dataset(tmp_path))
    assert found.category_names(2) == ["no", "yes"]
    assert found.true_boxes(3, ["yes", "maybe", "no"])[0].labels.tolist() == [0, 2]
    assert found.true_boxes(3, None)[0].labels.tolist() == [2, 1]


def test_yolo_has_no_background_class(tmp_path):
    names = ["__background__", "cat", "N/A", "dog"]
    assert samples(dataset(tmp_path)).true_boxes(4, names)[0].labels.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "has class 2, but the classes of the model are 0 to 1"),
        ("0 15 10 4 4", "a.1.txt, line 1"),
        ("cat 0.5 0.5 0.1 0.1", "line 1"),
        ("0 0.5 0.5 0.1 0.1 0.9", "line 1"),
        ("0 0.5 0.5 nan 0.1", "line 1"),
        ("0 0.5 0.5 -0.1 0.1", "line 1"),
    ],
)
def test_bad_lines(tmp_path, line, message):
    with pytest.raises(InputError, match=message):
        samples(dataset(tmp_path, line)).true_boxes(2, None)


@given(corners=st.lists(st.floats(0, 1), min_size=4, max_size=4))
def test_a_box_and_its_polygon_agree(tmp_path, corners):
    (x1, x2), (y1, y2) = sorted(corners[:2]), sorted(corners[2:])
    text = f"0 {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n0 {x2} {y1} {x1} {y2} {x2} {y2}"
    boxes = samples(dataset(tmp_path, text)).true_boxes(1, None)[0].boxes
    expected = [x1 * WIDTH, y1 * HEIGHT, x2 * WIDTH, y2 * HEIGHT]
    np.testing.assert_allclose(boxes, [expected] * 2, atol=1e-9)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif"])
def test_the_size_in_the_header_is_that_of_the_decoded_image(tmp_path, suffix):
    file = write(tmp_path / f"a{suffix}", **quarter_turn())
    assert upright_size(file) == decode_image(file).size[::-1] == (WIDTH, HEIGHT)
