import contextlib
import json

import numpy as np
import pytest
from annotated import HEIGHT, PREPROCESSING, WIDTH, quarter_turn, samples, stems, write
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as mask_api
from pycocotools.coco import COCO

from hvexport import InputError
from hvexport.data.categories import match_categories, names_in_order
from hvexport.data.coco import is_coco_json
from hvexport.data.coco_masks import draw_mask
from hvexport.runtime.tasks.ground_truth import IGNORED

CAT, SOFA, DOG = 1, 2, 5


def box(image, category, x, y, width, height, **more):
    outline = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    entry = {"image_id": image, "category_id": category, "bbox": [x, y, width, height]}
    return entry | {"segmentation": outline} | more


def coco(names=("a.jpg", "b.jpg", "c.jpg"), **changes):
    images = [
        {"id": 10 + n, "file_name": name, "height": HEIGHT, "width": WIDTH}
        for n, name in enumerate(names)
    ]
    categories = [
        {"id": id_, "name": name} for id_, name in {DOG: "dog", CAT: "cat", SOFA: "couch"}.items()
    ]
    annotations = [box(10, CAT, 4, 2, 6, 5), box(10, SOFA, 0, 0, 20, 10), box(11, DOG, 1, 1, 8, 8)]
    return json.dumps(
        {"images": images, "categories": categories, "annotations": annotations} | changes
    )


def dataset(root, text=None, file="instances.json", folder="."):
    for name in "abc":
        write(root / folder / f"{name}.jpg")
    return write(root / file, text or coco())


def labels(found, classes=3, names=None):
    return [image.labels.tolist() for image in found.true_boxes(classes, names)]


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("valid/_annotations.coco.json", "valid"),
        ("labels.JSON", "images"),
        ("labels.json", "data"),
        ("annotations/instances_val.json", "val"),
        ("annotations/instances_val2017.json", "val2017"),
        ("annotations/instances_val2017.json", "images/val2017"),
        ("annotations/val.json", "val/images"),
        ("annotations/export.json", "holiday"),
    ],
)
def test_the_file_finds_its_images_and_the_images_find_it(tmp_path, capsys, file, folder):
    path = dataset(tmp_path, "\ufeff" + coco(), file, folder)
    for source in (path, tmp_path / folder, tmp_path):
        found = samples(source)
        assert stems(found) == ["a", "b", "c"] and labels(found) == [[0, 1], [2], []]
    first = found.true_boxes(3, None)[0]
    assert first.boxes.tolist() == [[4, 2, 10, 7], [0, 0, 20, 10]]
    assert first.geometry == PREPROCESSING.geometry(HEIGHT, WIDTH)
    assert found.label_sets(3, None).tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0]]
    assert found.class_indices(7) is None and not capsys.readouterr().out


def test_splits_with_the_same_file_names_are_kept_apart(tmp_path):
    dataset(
        tmp_path, coco(annotations=[box(12, CAT, 0, 0, 2, 2)]), "annotations/train.json", "train"
    )
    dataset(tmp_path, None, "annotations/val.json", "val")
    assert labels(samples(tmp_path / "train")) == [[], [], [0]]
    assert labels(samples(tmp_path)) == [[], [], [0], [0, 1], [2], []]
    with pytest.raises(InputError, match="could describe"):
        samples(write(tmp_path / "annotations/other.json", coco()))


def test_paths_from_another_machine(tmp_path):
    path = dataset(tmp_path, coco([f"C:\\work\\{name}.jpg" for name in "abc"]), folder="images")
    assert labels(samples(path)) == [[0, 1], [2], []]


def test_a_folder_takes_only_instances_of_exactly_its_images(tmp_path, caplog):
    people = [{"id": id_, "name": "person", "keypoints": ["nose"]} for id_ in (CAT, SOFA, DOG)]
    dataset(tmp_path, coco(categories=people), "person_keypoints.json")
    write(tmp_path / "captions.json", coco(annotations=[{"image_id": 10, "caption": "A cat."}]))
    assert samples(tmp_path).true_boxes(3, None) is None
    write(tmp_path / "first.json", coco())
    second = write(tmp_path / "second.json", coco())
    with pytest.raises(InputError, match=r"both .*first.json and .*second.json"):
        labels(samples(tmp_path))
    second.unlink()
    write(tmp_path / "d.jpg")
    assert samples(tmp_path).true_boxes(3, None) is None
    assert "does not list exactly" in caplog.text


def test_labels_follow_their_images(tmp_path):
    found = samples(dataset(tmp_path))
    truth = dict(zip(stems(found), labels(found), strict=True))
    for part in (found.shuffled(1), found[1:], found.without(found[1:2]).shuffled()):
        assert labels(part) == [truth[stem] for stem in stems(part)]
        in_masks = [set(np.unique(mask.load())) - {0} for mask in part.true_masks(4, None, 255)]
        assert in_masks == [{label + 1 for label in truth[stem]} for stem in stems(part)]


@pytest.mark.parametrize(
    ("ids", "classes", "names", "expected"),
    [
        ([1, 2, 5], 6, None, [1, 2, 5]),
        ([1, 2, 5], 3, None, [0, 1, 2]),
        ([1, 2, 5], 4, None, [1, 2, 3]),
        ([1, 2, 3], 4, None, [1, 2, 3]),
        ([1, 2, 5], None, None, [1, 2, 5]),
        ([1, 2, 5], None, ["LABEL_0", "LABEL_1", "LABEL_2"], [0, 1, 2]),
        ([1, 2, 5], 5, ["N/A", "Dog", "N/A", "sofa", "cat"], [4, 3, 1]),
        ([1, 2, 5], 3, ["__background__", "dog", "bird"], [None, None, 1]),
        ([0, 1, 3], 4, None, "several ways"),
        ([1, 2, 5], 80, None, "do not match"),
        ([1, 2, 5], 3, ["cat", "cat", "dog"], "two classes called 'cat'"),
    ],
)
def test_categories_become_the_models_classes(ids, classes, names, expected):
    categories = dict(zip(ids, ["cat", "couch", "dog"], strict=True))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            match_categories(categories, classes, names, "a.json")
    else:
        assert (
            list(map(match_categories(categories, classes, names, "a.json").get, ids)) == expected
        )


@given(st.sets(st.integers(0, 9), min_size=1), st.integers(1, 10))
def test_the_names_that_categories_give_lead_back_to_the_same_classes(ids, classes):
    categories = {id_: f"class{id_}" for id_ in ids}
    if names := names_in_order(categories, classes):
        assert len(names) == classes
        by_count = match_categories(categories, classes, None, "")
        assert match_categories(categories, classes, names, "") == by_count
    else:
        with pytest.raises(InputError):
            match_categories(categories, classes, None, "")


def test_category_names_and_telling_coco_json_from_other_files(tmp_path):
    path = dataset(tmp_path)
    assert samples(path).category_names(6) == ["background", "cat", "couch", "N/A", "N/A", "dog"]
    assert samples(path).category_names(9) is None
    others = [write(tmp_path / "table.json", '{"images": 50}'), write(tmp_path / "cut.json", "{")]
    assert is_coco_json(path) and not any(map(is_coco_json, [*others, tmp_path, "absent.json"]))


def test_roboflows_parent_category_is_no_class(tmp_path):
    pets = [{"id": id_, "name": f"pet{id_}", "supercategory": "pets"} for id_ in (CAT, SOFA, DOG)]
    text = coco(categories=[{"id": 0, "name": "pets", "supercategory": "none"}, *pets])
    assert labels(samples(dataset(tmp_path, text))) == [[0, 1], [2], []]


@pytest.mark.parametrize("compressed", [False, True])
def test_masks_put_small_objects_on_top_and_ignore_crowds(tmp_path, compressed):
    crowd = {"size": [HEIGHT, WIDTH], "counts": [HEIGHT * 18, HEIGHT * 12]}
    if compressed:
        crowd["counts"] = mask_api.frPyObjects(crowd, HEIGHT, WIDTH)["counts"].decode()
    annotations = json.loads(coco())["annotations"]
    annotations.append(box(10, DOG, 0, 0, 0, 0, segmentation=crowd, iscrowd=1, bbox=None))
    found = samples(dataset(tmp_path, coco(annotations=annotations)))
    expected = np.zeros((HEIGHT, WIDTH), int)
    expected[:, 18:], expected[:10, :20], expected[2:7, 4:10] = IGNORED, 2, 1
    assert np.array_equal(found.true_masks(4, None, 255)[0].load(), expected)
    boxes = found.true_boxes(4, None)[0]
    assert boxes.is_crowd.tolist() == [False, False, True]
    assert boxes.boxes[2].tolist() == [18, 0, WIDTH, HEIGHT]


@pytest.mark.parametrize(
    ("names", "cat", "sofa", "rest"),
    [
        (["background", "bird", "cat"], 2, 0, 0),
        (["cat", "sofa", "background"], 0, 1, 2),
        (["wall", "sky", "sofa", "cat"], 3, 2, IGNORED),
        (["cat"], 1, 0, 0),
    ],
)
def test_masks_for_a_model_with_other_classes(tmp_path, names, cat, sofa, rest):
    mask = samples(dataset(tmp_path)).true_masks(len(names), names, 255)[0].load()
    assert [mask[3, 5], mask[0, 0], mask[-1, -1]] == [cat, sofa, rest]


@given(seed=st.integers(0, 999), density=st.sampled_from([0, 0.01, 0.5, 0.99, 1]))
def test_run_lengths_are_read_as_pycocotools_writes_them(seed, density):
    region = np.random.default_rng(seed).random((HEIGHT, WIDTH)) < density
    encoding = mask_api.encode(np.asfortranarray(region, np.uint8))

    def drawn(counts):
        entry = box(0, CAT, 0, 0, 1, 1, segmentation=encoding | {"counts": counts}, iscrowd=0)
        return draw_mask([entry], region.shape, {CAT: 1}, 0, "a.json")

    assert np.array_equal(drawn(encoding["counts"].decode()), region)
    with pytest.raises(InputError, match="do not add up"):
        drawn(encoding["counts"].decode()[:-1])


def test_boxes_alone_give_no_masks(tmp_path):
    text = coco(annotations=[box(10, CAT, 0, 0, 2, 2, segmentation=[])])
    assert samples(dataset(tmp_path, text)).true_masks(4, None, 255) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "lists no `images`"),
        ('{"images": [', "not valid JSON"),
        (coco(images=[{"id": 1}]), "no 'file_name'"),
        (coco(["a.jpg", "gone.jpg"]), "lacks 1 of the images.*gone.jpg"),
        (coco(["x.jpg", "y.jpg"]), "cannot find x.jpg"),
        (coco(annotations=[box(10, 9, 0, 0, 1, 1)]), "category 9, which is not listed"),
        (coco(annotations=[box(10, CAT, 5, 5, -2, 1)]), "bbox"),
        (coco(annotations=[box(10, CAT, 0, 0, 1e9, 1)]), "far outside"),
        (coco().replace(f'"width": {WIDTH}', '"width": 60'), "60 wide"),
    ],
    ids=lambda value: value[-20:],
)
def test_damaged_files(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        samples(dataset(tmp_path, text)).true_masks(4, None, 255)[0].load()


VALUES = st.recursive(
    st.none() | st.integers(-2, 700) | st.floats() | st.text("09Pa", max_size=4),
    lambda inner: (
        st.lists(inner, max_size=6)
        | st.fixed_dictionaries({"size": st.just([HEIGHT, WIDTH]), "counts": inner})
    ),
    max_leaves=8,
)


@given(key=st.sampled_from(["bbox", "segmentation", "iscrowd", "category_id"]), value=VALUES)
def test_any_value_gives_labels_or_a_clear_error(tmp_path, key, value):
    path = dataset(tmp_path, coco(annotations=[box(10, CAT, 1, 1, 4, 4) | {key: value}]))
    with contextlib.suppress(InputError):
        assert np.isfinite(samples(path).true_boxes(4, None)[0].boxes).all()
        for mask in samples(path).true_masks(4, None, 255) or ():
            assert set(np.unique(mask.load())) <= {IGNORED, 0, 1, 2, 3}


def test_annotations_are_of_the_upright_image(tmp_path):
    path = dataset(tmp_path)
    write(tmp_path / "b.jpg", **quarter_turn())
    with pytest.raises(InputError, match="after any EXIF rotation"):
        labels(samples(path))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
def test_real_annotations_match_pycocotools(data_folder):
    root = data_folder / "data/coco"
    assert samples(root / "calibration").true_boxes(91, None) is None
    found, reference = samples(root / "val")[:20], COCO(root / "annotations/instances_val.json")
    truth = zip(
        stems(found), found.true_boxes(91, None), found.true_masks(91, None, 0), strict=True
    )
    for stem, boxes, mask in truth:
        entries, covered = reference.imgToAnns[int(stem)], np.zeros(mask.geometry.image, bool)
        assert boxes.labels.tolist() == [entry["category_id"] for entry in entries]
        for entry in entries:
            covered |= reference.annToMask(entry) > 0
        assert np.array_equal(mask.load() != 0, covered)
