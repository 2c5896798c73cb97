"""COCO's mAP, by pycocotools, which is imported on use."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.boxes import Detections
from hvexport.runtime.tasks.ground_truth import TrueBoxes
from hvexport.runtime.tasks.results import corner_and_size
from hvexport.runtime.tensor_spec import Array


def coco_map(found: Sequence[Detections], truths: Sequence[TrueBoxes]) -> float | None:
    """The mean average precision over IoU 0.5 to 0.95. None if the images have no objects."""
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError as error:
        raise InputError("mAP needs pycocotools: pip install pycocotools") from error

    classes = sorted({label for own in truths for label in own.labels.tolist()})

    def dataset(rows: list[dict[str, Any]]) -> Any:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in range(len(truths))],
            "categories": [{"id": label} for label in classes],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    true_rows, found_rows = [], []
    for image, (truth, own) in enumerate(zip(truths, found, strict=True)):
        true_rows += _rows(image, truth.boxes, truth.labels, "iscrowd", truth.is_crowd.astype(int))
        found_rows += _rows(image, own.boxes, own.labels, "score", own.scores)
    if not classes:
        return None
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(true_rows), dataset(found_rows), "bbox")
        # Only the headline figure: objects of all sizes, and 100 detections of a class per image.
        settings = evaluation.params
        settings.areaRng, settings.areaRngLbl, settings.maxDets = [[0, 1e12]], ["all"], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = evaluation.eval["precision"]
    return float(precisions[precisions > -1].mean()) if (precisions > -1).any() else None


def _rows(image: int, boxes: Array, labels: Array, key: str, values: Array) -> list[dict[str, Any]]:
    columns = (own.tolist() for own in (corner_and_size(boxes), labels, values))
    return [
        {"image_id": image, "bbox": box, "area": box[2] * box[3], "category_id": label, key: value}
        for box, label, value in zip(*columns, strict=True)
    ]
