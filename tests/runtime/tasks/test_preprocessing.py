import json
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from hvexport import InputError
from hvexport.runtime import records
from hvexport.runtime.tasks.preprocessing import (
    CROP_MODES,
    INTERPOLATIONS,
    Preprocessing,
    decode_image,
)

WHOLE = Preprocessing((12, 20), crop=1.0)


def noise(height, width, channels=3):
    return np.random.RandomState(0).randint(0, 256, (height, width, channels), np.uint8)


@settings(max_examples=200)
@given(
    image=st.tuples(st.integers(20, 90), st.integers(20, 90)),
    size=st.sampled_from([(32, 32), (33, 33), (24, 40), (41, 22)]),
    crop=st.sampled_from([0.875, 0.9, 0.95, 1.0, 1.15]),
    crop_mode=st.sampled_from(["center", "squash", "border"]),
    interpolation=st.sampled_from(INTERPOLATIONS),
)
def test_equal_to_timm(image, size, crop, crop_mode, interpolation):
    image = Image.fromarray(noise(*image))
    ours = Preprocessing(size, crop=crop, crop_mode=crop_mode, interpolation=interpolation)
    theirs = create_transform(
        (3, *size), crop_pct=crop, crop_mode=crop_mode, interpolation=interpolation
    )
    assert np.array_equal(ours(image), theirs(image).numpy())


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.png"),
        ("LA", "a.png"),
        ("1", "a.bmp"),
        ("RGBA", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.tif"),
    ],
)
def test_every_colour_mode_becomes_rgb(mode, name, tmp_path):
    image = Image.fromarray(noise(12, 20)).convert(mode)
    image.save(tmp_path / name)
    assert np.array_equal(WHOLE.frame(tmp_path / name), image.convert("RGB"))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_16_bit_grey_is_scaled_not_clipped(name, tmp_path):
    grey = noise(12, 20, 1)
    Image.fromarray(grey[..., 0].astype(np.uint16) * 257).save(tmp_path / name)
    assert np.array_equal(WHOLE.frame(tmp_path / name), grey.repeat(3, 2))


def test_exif_rotation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(noise(12, 20))).save(tmp_path / "写真.png", exif=exif)
    assert np.array_equal(WHOLE.frame(tmp_path / "写真.png"), noise(12, 20))


def test_one_mean_gives_one_channel():
    grey = Preprocessing((8, 8), mean=(0.5,), std=(0.5,))
    assert np.array_equal(grey(Image.new("RGB", (9, 9), "white")), np.ones((1, 8, 8)))


def test_unusable_images_are_named(tmp_path):
    Image.fromarray(noise(64, 64)).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:1500])
    (tmp_path / "text.jpg").write_text("not a photo")
    (tmp_path / "large.pgm").write_bytes(b"P5 12000 12000 255 ")
    (tmp_path / "huge.pgm").write_bytes(b"P5 90000 90000 255 ")
    Image.new("L", (60000, 1)).save(tmp_path / "thin.png")
    Image.new("F", (8, 8)).save(tmp_path / "float.tif")
    causes = {
        "cut.jpg": "truncated",
        "text.jpg": "not an image",
        "large.pgm": "million pixels",
        "huge.pgm": "million pixels",
        "thin.png": "too narrow",
        "float.tif": "floating-point",
        "absent.jpg": "No such file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            Preprocessing()(tmp_path / name)


def test_json_round_trip_and_version():
    original = Preprocessing((8, 9), (0.5,), (0.25,), 1.0, "squash", "nearest")
    stored = json.loads(json.dumps(original.to_json()))
    assert Preprocessing.from_json(stored) == original
    assert stored["version"] == 1 and "fill" not in stored
    assert records.from_json(Preprocessing, stored, "bundle.json") == original
    with pytest.raises(InputError, match="format 3"):
        Preprocessing.from_json(stored | {"version": 3})


@pytest.mark.parametrize(
    "fields",
    [
        {"crop_mode": "letterbox"},
        {"crop_mode": "letterbox", "fill": (0, 10, 20), "anchor": "top-left"},
        {"crop_mode": "shorter", "max_side": 300, "multiple": 32},
        {"rounding": "transformers"},
    ],
)
def test_newer_settings_are_stored_as_version_2(fields):
    original = Preprocessing(**fields)
    stored = json.loads(json.dumps(original.to_json()))
    assert stored["version"] == 2 and Preprocessing.from_json(stored) == original
    assert records.from_json(Preprocessing, json.loads(records.dumps(original)), "") == original


@pytest.mark.parametrize(("anchor", "top"), [("center", 4), ("top-left", 0)])
def test_letterbox_keeps_the_whole_image(anchor, top):
    image = Image.fromarray(noise(22, 40))
    letterbox = Preprocessing((20, 20), crop_mode="letterbox", fill=(1, 2, 3), anchor=anchor)
    expected = Image.new("RGB", (20, 20), (1, 2, 3))
    expected.paste(image.resize((20, 11), Image.Resampling.BICUBIC), (0, top))
    assert np.array_equal(letterbox.frame(image), expected)
    boxes = letterbox.geometry(22, 40).boxes_in_image(np.array([[0, top, 20, top + 11]]))
    assert boxes.tolist() == [[0, 0, 40, 22]]


@pytest.mark.parametrize(
    ("fields", "image", "resized", "size"),
    [
        ({}, (48, 64), (80, 106), (80, 106)),
        ({"max_side": 120}, (90, 30), (120, 40), (120, 40)),
        ({"multiple": 32}, (48, 64), (64, 96), (64, 96)),
        ({"multiple": 32, "to_multiple": "up"}, (48, 64), (96, 128), (96, 128)),
        ({"multiple": 32, "to_multiple": "pad"}, (48, 64), (80, 106), (96, 128)),
        ({"multiple": 32, "max_side": 100}, (1, 900), (32, 96), (32, 96)),
    ],
)
def test_the_shorter_side_sets_the_size(fields, image, resized, size):
    shorter = Preprocessing((80, 90), crop_mode="shorter", **fields)
    assert shorter.geometry(*image).resized == resized
    assert shorter(noise(*image)).shape == (3, *size)


@given(
    image=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    crop_mode=st.sampled_from(CROP_MODES),
    channels=st.sampled_from([1, 3]),
    grey=st.booleans(),
)
def test_an_array_equals_its_pillow_image(image, crop_mode, channels, grey):
    array = noise(*image)[::-1, :, 0] if grey else noise(*image)[..., ::-1]
    ours = Preprocessing((16, 24), (0.5,) * channels, (0.5,) * channels, crop_mode=crop_mode)
    assert np.array_equal(ours(array), ours(Image.fromarray(array)))
    assert ours(array).shape[1:] == ours.geometry(*image).input
    assert np.array_equal(decode_image(array), Image.fromarray(array).convert("RGB"))


@pytest.mark.parametrize(
    "image",
    [
        noise(8, 8) / 255,
        noise(3, 8, 8),
        noise(8, 8, 4),
        noise(8, 8)[None],
        noise(0, 8),
        [[0]],
        None,
    ],
)
def test_anything_else_is_refused(image):
    with pytest.raises(InputError, match=r"uint8|empty"):
        WHOLE(image)


def test_an_array_of_the_right_size_needs_no_pillow(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert np.array_equal(WHOLE.frame(noise(12, 20)), noise(12, 20))
    assert replace(WHOLE, crop_mode="letterbox").frame(noise(10, 20))[0, 0].tolist() == [114] * 3
    with pytest.raises(InputError, match="needs Pillow"):
        WHOLE.frame(noise(24, 40))


@pytest.mark.parametrize(
    "fields",
    [
        {"std": (0, 1, 1)},
        {"mean": (124, 116, 104)},
        {"crop": 224},
        {"interpolation": "cubic"},
        {"fill": (256,)},
        {"fill": (0, 0)},
        {"anchor": "left"},
        {"max_side": 100, "crop_mode": "shorter"},
    ],
)
def test_senseless_settings_are_refused(fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        Preprocessing(**fields)
