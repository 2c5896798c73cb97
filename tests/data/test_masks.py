import numpy as np
import pytest
from annotated import HEIGHT, WIDTH, quarter_turn, samples, stems, write
from PIL import Image

from hvexport import InputError
from hvexport.runtime.tasks.ground_truth import IGNORED


def stripes(*values, dtype=np.uint8):
    return np.tile(np.repeat(np.array(values, dtype), WIDTH // len(values)), (HEIGHT, 1))


def dataset(root, *masks, suffix=".png"):
    for number, mask in enumerate(masks):
        write(root / f"images/{number}.jpg")
        write(root / f"masks/{number}{suffix}", mask)
    return samples(root)


def loaded(found, classes=3, ignore_index=255):
    """The stripes of each mask."""
    masks = [mask.load() for mask in found.true_masks(classes, None, ignore_index)]
    assert {mask.shape for mask in masks} == {(HEIGHT, WIDTH)}
    return [list(dict.fromkeys(mask[0].tolist())) for mask in masks]


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/#.png", "masks/#.png"),
        ("images/#.jpg", "Annotations/#.PNG"),
        ("images/val/#.jpg", "labels/val/#_mask.png"),
        ("val/imgs/img_#.jpg", "val/gt/mask_#.png"),
        ("img_dir/val/#.jpg", "ann_dir/val/#.jpg.png"),
        ("JPEGImages/#.jpg", "SegmentationClass/#.png"),
        ("val_images/#.jpg", "val_masks/#.gif"),
        ("val/#.png", "val_labels/#_L.png"),
        ("val/#.png", "valannot/#.png"),
        ("scans/#.png", "masks/#.png"),
        ("val/#.jpg", "val/masks/#.png"),
        ("val/#.tif", "val/#_mask.tif"),
        ("val/#.jpg", "val/#.png"),
        ("leftImg8bit/val/ulm/#_leftImg8bit.png", "gtFine/val/ulm/#_gtFine_labelTrainIds.png"),
    ],
)
def test_masks_are_labels_and_never_images(tmp_path, image, mask):
    files = [write(tmp_path / image.replace("#", str(n))) for n in range(3)]
    for n in range(3):
        file = write(tmp_path / mask.replace("#", str(n)), stripes(n, 255))
        if file.suffix == ".gif":
            write(file, stripes(n, 255), optimize=False)  # or Pillow renumbers the palette
    for source in (tmp_path, files[0].parent):
        found = samples(source)
        assert [item.path for item in found.items] == files
        assert loaded(found) == [[n, IGNORED] for n in range(3)]
    part = found.shuffled(3).without(found[:1])
    assert loaded(part) == [[files.index(item.path), IGNORED] for item in part.items]
    assert found.true_boxes(3, None) is None
    if file.parent != files[0].parent:
        with pytest.raises(InputError, match="holds masks, not images"):
            samples(file.parent)


@pytest.mark.parametrize(
    "files",
    [
        ("faces/#.jpg", "masks/#.jpg"),
        ("face/#.png", "face_mask/#.png"),
        ("a_no_mask/#.png", "mask/#.png"),
        ("photos/#.png", "masks/#.png"),
        ("images/cat#.png", "masks/#.png"),
        ("bare/#.jpg", "covered/#_mask.png"),
    ],
)
@pytest.mark.parametrize("root", [".", "images"])
def test_a_class_may_be_called_masks(tmp_path, files, root):
    for name in files:
        for n in range(2):
            write(tmp_path / root / name.replace("#", str(n)))
    found = samples(tmp_path)
    assert found.class_indices(2).tolist() == [0, 0, 1, 1]
    assert found.true_masks(2, None, 255) is None


def test_instance_masks_are_neither_images_nor_classes(tmp_path):
    write(tmp_path / "JPEGImages/a.jpg")
    write(tmp_path / "SegmentationClass/a.png", stripes(0, 2))
    write(tmp_path / "SegmentationObject/a.png", stripes(0, 1))
    assert loaded(samples(tmp_path)) == [[0, 2]]


def test_a_list_may_name_each_mask(tmp_path):
    write(tmp_path / "x/a.jpg")
    write(tmp_path / "y/first.png", stripes(2, 1))
    for text in ("x/a.jpg y/first.png", "image,mask\nx/a.jpg,y/first.png"):
        assert loaded(samples(write(tmp_path / "pairs.csv", text))) == [[2, 1]]


def test_every_pixel_format_gives_the_same_classes(tmp_path):
    values = stripes(2, 0, 255)
    palette = Image.fromarray(values)
    palette.putpalette(np.random.default_rng(0).bytes(768))
    others = [Image.fromarray(values).convert(mode) for mode in ("RGB", "RGBA", "LA")]
    found = dataset(tmp_path, values, palette, values.astype(np.uint16), *others)
    assert loaded(found) == [[2, 0, IGNORED]] * 6


@pytest.mark.parametrize(
    ("masks", "classes", "ignore_index", "expected"),
    [
        ([(0, 255), (0,)], 2, 255, [[0, 1], [0]]),
        ([(0, 255), (255,)], 1, 255, [[0, 1], [1]]),
        ([(0, 65535)], None, 255, [[0, 1]]),
        ([(0, 255), (0, 1)], 2, 255, [[0, IGNORED], [0, 1]]),
        ([(300, 65535)], 400, 65535, [[300, IGNORED]]),
        ([(0, 1), (1, 2)], 3, 0, [[IGNORED, 1], [1, 2]]),
    ],
)
def test_the_whole_set_decides_what_a_value_means(tmp_path, masks, classes, ignore_index, expected):
    found = dataset(tmp_path, *(stripes(*values, dtype=np.uint16) for values in masks))
    assert loaded(found, classes, ignore_index) == expected
    assert loaded(found[:1], classes, ignore_index) == expected[:1]


def test_only_black_and_white_masks_may_be_jpeg(tmp_path):
    assert loaded(dataset(tmp_path, stripes(0, 255), suffix=".jpg"), 2) == [[0, 1]]
    with pytest.raises(InputError, match="is a JPEG"):
        loaded(dataset(tmp_path, stripes(0, 1, 2), suffix=".jpg"))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (stripes(0, 3), "the value 3, which is neither one of the model's 3 classes"),
        (stripes(0, 1)[:10], "30 wide and 10 high, but .* is 30 wide and 20 high"),
        (np.dstack([stripes(0, 128), stripes(0, 0), stripes(0, 0)]), "colour image"),
        ("not a picture", "cannot read"),
    ],
)
def test_bad_masks(tmp_path, mask, message):
    found = dataset(tmp_path, stripes(0, 1), mask)
    assert stems(found) == ["0", "1"] and loaded(found[:1]) == [[0, 1]]
    with pytest.raises(InputError, match=message):
        loaded(found)


def test_every_image_needs_one_mask(tmp_path):
    dataset(tmp_path, stripes(0, 1))
    write(tmp_path / "images/new.jpg")
    with pytest.raises(InputError, match=r"1 of 2 images have no mask, such as .*new.jpg"):
        loaded(samples(tmp_path))
    write(tmp_path / "labels/0.png", stripes(0, 1))
    with pytest.raises(InputError, match="could be the mask of"):
        loaded(samples(tmp_path))


def test_a_mask_is_of_the_upright_image(tmp_path):
    dataset(tmp_path, stripes(0, 1).T.copy())
    write(tmp_path / "images/0.jpg", **quarter_turn())
    (mask,) = samples(tmp_path).true_masks(2, None, 255)
    assert mask.geometry.image == mask.load().shape == (WIDTH, HEIGHT)
