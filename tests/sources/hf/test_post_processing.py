"""Our boxes and masks against those of transformers' own post-processing."""

import numpy as np
import pytest
import tiny_transformers
import torch
from PIL import Image

from hvexport.options.model import ModelOptions
from hvexport.runtime.tasks.base import Request
from hvexport.sources.opening import open_model

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 130, 3), dtype=np.uint8))
SIZES = [(IMAGE.height, IMAGE.width)]


def results(name, folder):
    """Our result, and the model's outputs with its processor."""
    model, processor = tiny_transformers.make(name)
    with open_model(tiny_transformers.save(folder, model, processor), ModelOptions()) as source:
        outputs = source.run({"pixel_values": source.preprocessing(IMAGE)[None]})
        request = Request(0, source.preprocessing.geometry(*SIZES[0]), source.labels, threshold=0)
        ours = source.task.decode(outputs, request)
    with torch.no_grad():
        return ours, model(**processor(IMAGE, return_tensors="pt")), processor


@pytest.mark.parametrize("name", ["detr", "yolos", "conditional-detr"])
def test_boxes(name, tmp_path):
    ours, outputs, processor = results(name, tmp_path)
    (theirs,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=SIZES)
    order = theirs["scores"].argsort(descending=True)
    assert len(order) and ours.class_ids.tolist() == theirs["labels"][order].tolist()
    np.testing.assert_allclose(ours.scores, theirs["scores"][order], atol=1e-5)
    np.testing.assert_allclose(ours.boxes, theirs["boxes"][order], atol=1e-2)


@pytest.mark.parametrize("name", ["segformer", "upernet"])
def test_masks(name, tmp_path):
    ours, outputs, processor = results(name, tmp_path)
    (theirs,) = processor.post_process_semantic_segmentation(outputs, target_sizes=SIZES)
    assert (ours.mask == theirs.numpy()).mean() > 0.999
