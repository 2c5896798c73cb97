"""Masks, NMS and mAP in NumPy, against PyTorch's, torchvision's and pycocotools' own."""

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from hvexport.runtime.tasks import masks
from hvexport.runtime.tasks.boxes import Detections, suppress
from hvexport.runtime.tasks.coco_map import coco_map
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import TrueBoxes

sizes = st.tuples(st.integers(1, 40), st.integers(1, 40))


@given(sizes, sizes, st.integers(2, 9), st.sampled_from([50, 1 << 22]))
def test_a_mask_is_the_argmax_of_bilinear_logits(cells, image, classes, at_once):
    logits = torch.randn(1, classes, *cells, generator=torch.Generator().manual_seed(0))
    resized = torch.nn.functional.interpolate(logits, image, mode="bilinear")[0].numpy()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "_VALUES_AT_ONCE", at_once)
        mask = masks.resize_logits(logits[0].numpy(), Geometry(image, (64, 64), (0, 0), (64, 64)))
    np.testing.assert_allclose(
        np.take_along_axis(resized, mask[None], 0)[0], resized.max(0), atol=1e-4
    )


def test_padding_is_cut_off_and_cropped_pixels_have_no_class():
    labels = np.arange(16).reshape(4, 4)
    padded = masks.resize_label_map(labels, Geometry((2, 4), (4, 8), (2, 0), (8, 8)))
    assert padded.tolist() == labels[1:3].tolist()
    cropped = masks.resize_label_map(labels, Geometry((4, 6), (8, 12), (0, -2), (8, 8)))
    assert cropped[0].tolist() == [-1, 0, 1, 2, 3, -1]


def random_boxes(random, count):
    corners = random.uniform(0, 60, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(5, 50, (count, 2))])
    return Detections(boxes, random.uniform(size=count), random.integers(3, size=count)).best()


@given(st.integers(0, 60), st.sampled_from([0.3, 0.6]))
def test_nms(count, iou):
    found = random_boxes(np.random.default_rng(count), count)
    kept = torchvision.ops.batched_nms(*map(torch.tensor, vars(found).values()), iou).numpy()
    assert suppress(found, iou, 100).scores.tolist() == found.scores[kept].tolist()


def test_map_is_the_first_figure_of_cocos_summary():
    random, truths, found, rows, results = np.random.default_rng(0), [], [], [], []
    for image in range(6):
        true = random_boxes(random, image)
        truths.append(TrueBoxes(None, true.boxes, true.labels, true.scores < 0.2))
        found.append(
            Detections(true.boxes + random.normal(0, 1.5, (image, 4)), true.scores, true.labels)
        )
        for into, own in ((rows, true), (results, found[-1])):
            for (x, y, right, bottom), score, label in zip(*vars(own).values(), strict=True):
                entry = {"image_id": image, "category_id": label, "score": score}
                entry |= {"bbox": [x, y, right - x, bottom - y], "area": 100, "id": len(into) + 1}
                into.append(entry | {"iscrowd": int(score < 0.2)})
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": n} for n in range(6)], "annotations": rows}
    coco.dataset["categories"] = [{"id": n} for n in range(3)]
    coco.createIndex()
    evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
    for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
        step()
    assert 0.2 < coco_map(found, truths) == pytest.approx(evaluation.stats[0])
