import numpy as np
import pytest
import transformers as tf
from PIL import Image
from tiny_transformers import EDGES, SQUARE

from hvexport.sources.hf.processor import UnsupportedStep, colour_steps, with_geometry

BOX = {"max_height": 40, "max_width": 56}
PADDED = {"size": BOX, "do_pad": True, "pad_size": {"height": 40, "width": 56}}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": SQUARE}


def preprocessing_of(processor, inputs=()):
    return with_geometry(colour_steps(processor, 3), processor, inputs)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}}),
        ("ViT", {"size": SQUARE, "do_normalize": False}),
        ("ViT", {"size": SQUARE, "do_normalize": False, "do_rescale": False}),
        ("ViT", {"size": SQUARE, "rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}),
        ("Bit", CROPPED),
        ("Bit", {"size": {"shortest_edge": 29}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 39, "width": 39}, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 45}, "crop_pct": 0.9}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("PoolFormer", CROPPED),
        ("Levit", CROPPED),
        ("MobileViT", CROPPED),
        ("EfficientNet", {"size": SQUARE}),
        ("Segformer", {"size": SQUARE}),
        ("Detr", {"size": EDGES}),
        ("Yolos", {"size": EDGES}),
        ("Yolos", PADDED),
        ("RTDetr", {"size": SQUARE}),
        ("Mask2Former", {"size": EDGES, "size_divisor": 32}),
    ],
)
def test_preprocessing_equals_the_processor(name, settings):
    processor = getattr(tf, f"{name}ImageProcessorPil")(**settings)
    ours, random = preprocessing_of(processor), np.random.RandomState(1)
    for size in [(48, 64), (48, 80), (81, 48), *random.randint(30, 110, (12, 2))]:
        image = Image.fromarray(random.randint(0, 256, (*size, 3), np.uint8))
        (theirs,) = processor(image, return_tensors="np")["pixel_values"]
        np.testing.assert_allclose(ours(image), theirs, rtol=2e-6, atol=4e-6)


@pytest.mark.parametrize(
    ("name", "settings", "step"),
    [
        ("DPT", {"size": SQUARE, "keep_aspect_ratio": True}, "keep_aspect_ratio"),
        ("ViT", {"do_resize": False}, "way of its own"),
        ("Detr", PADDED, "pixel_mask"),
        ("Siglip2", {}, "patches"),
    ],
)
def test_a_step_that_cannot_be_reproduced_is_refused(name, settings, step):
    processor = getattr(tf, f"{name}ImageProcessorPil")(**settings)
    with pytest.raises(UnsupportedStep, match=step):
        preprocessing_of(processor, ["pixel_mask"])
