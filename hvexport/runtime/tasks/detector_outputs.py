"""The layouts in which detectors give their results: recognising each, and decoding it.

| Layout | Outputs | As in |
|---|---|---|
| `queries` | Class scores (B, N, C) and boxes (B, N, 4) | DETR, or a dense head before NMS |
| `grid` | One array of a box and its class scores for each of N cells, either way round | YOLO |
| `rows` | One array (N, 6) of a box, its score and its class | YOLO with NMS |
| `lists` | Boxes (N, 4) and scores (N,), or both as (N, 5), and classes (N,) | torchvision |

The last two may have a batch axis, or `lists` may have a set of outputs for each image.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from hvexport.runtime.tasks.base import ModelDescription
from hvexport.runtime.tasks.boxes import Detections, suppress
from hvexport.runtime.tasks.scores import is_probability, sigmoid, softmax
from hvexport.runtime.tensor_spec import Array, Feeds

MOST_QUERIES = 1000  # more boxes than this come from a dense head, which needs NMS
_MOST_OBJECTS, _MOST_BEFORE_NMS, _LOWEST_SCORE = 300, 3000, 0.001
_NMS_IOU = 0.6
_NOTHING_FOUND = -2.0
_BOXES_TO_TELL_CORNERS = 50
_LARGEST_FRACTION = 2.0  # a larger coordinate is in pixels


@dataclass(frozen=True)
class DetectorOutputs:
    layout: Literal["queries", "grid", "rows", "lists"] = "lists"
    names: tuple[tuple[str, ...], ...] = ()
    """The outputs of the boxes, scores and classes, with a tuple for each image if unbatched.

    The name is empty where the layout has no such output.
    """
    width: int = 0
    """How many scores each box has, in `queries` and `grid`."""
    channels_first: bool = False
    box_format: Literal["xyxy", "cxcywh"] = "xyxy"
    normalized: bool = False
    """Whether coordinates are fractions of the input's width and height."""
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    """What turns the scores into probabilities. Softmax's last class means "no object"."""
    objectness: bool = False
    """Whether the first score multiplies the others."""
    nms_iou: float | None = None

    @property
    def classes(self) -> int | None:
        return self.width - self.objectness - (self.activation == "softmax") if self.width else None

    @property
    def is_sorted(self) -> bool:
        """Whether the model chose and ordered the rows itself."""
        return self.layout in ("rows", "lists")

    def objects(self, outputs: Feeds) -> list[Detections]:
        """Each image's objects. Those of a sorted layout keep their rows."""
        return [
            Detections(boxes, scores, labels) if self.is_sorted else self._select(boxes, scores)
            for boxes, scores, labels in self.decoded(outputs)
        ]

    def decoded(self, outputs: Feeds) -> list[tuple[Array, Array, Array]]:
        """As `images`, but with the boxes as corners and the scores as probabilities."""
        found = []
        for boxes, scores, labels in self.images(outputs):
            if self.box_format == "cxcywh":
                boxes = np.hstack(
                    [boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2]
                )
            if self.activation != "none":
                scores = (
                    sigmoid(scores) if self.activation == "sigmoid" else softmax(scores)[:, :-1]
                )
            if self.objectness:
                scores = scores[:, :1] * scores[:, 1:]
            found.append((boxes, scores, labels))
        return found

    def images(self, outputs: Feeds) -> list[tuple[Array, Array, Array]]:
        """The boxes, scores and any classes of each image, as the model gave them."""
        found: list[tuple[Array, Array, Array]] = []
        for boxes_name, scores_name, labels_name in self.names:
            rows = outputs[boxes_name].astype(np.float64)
            rows = np.swapaxes(rows, -1, -2) if self.channels_first else rows
            rest = rows[..., 4] if self.is_sorted and not scores_name else rows[..., 4:]
            scores = outputs[scores_name].astype(np.float64) if scores_name else rest
            labels = rows[..., 5] if self.layout == "rows" else np.zeros(rows.shape[:-1])
            labels = np.rint(outputs[labels_name] if labels_name else labels).astype(np.int64)
            parts = (rows[..., :4], scores, labels)
            found += zip(*parts, strict=True) if rows.ndim == 3 else [parts]
        return found

    def _select(self, boxes: Array, scores: Array) -> Detections:
        if self.activation == "softmax" or self.nms_iou is not None:
            found = Detections(boxes, scores.max(1), scores.argmax(1))
        else:  # with a sigmoid, one query may stand for several classes
            best = np.argsort(-scores, axis=None, kind="stable")[:_MOST_OBJECTS]
            rows, labels = np.divmod(best, scores.shape[1])
            found = Detections(boxes[rows], scores[rows, labels], labels)
        if self.nms_iou is None:
            return found.best()
        likely = found[found.scores >= _LOWEST_SCORE].best(_MOST_BEFORE_NMS)
        return suppress(likely, self.nms_iou, _MOST_OBJECTS)


def recognise_outputs(model: ModelDescription) -> DetectorOutputs | None:
    floats = {
        name: x
        for name, x in model.outputs.items()
        if x.dtype.kind == "f" and (x.ndim == 2 or (x.ndim == 3 and len(x) == model.batch))
    }
    found = _lists(model, floats) or _queries(model, floats) or _one_array(model, floats)
    return found and _with_box_format(found, model.outputs)


def _lists(model: ModelDescription, floats: Feeds) -> DetectorOutputs | None:
    groups, unused = [], dict(model.outputs)
    for name, boxes in floats.items():
        beside = [own for own, x in unused.items() if x.shape == boxes.shape[:-1]]
        labels = [own for own in beside if unused[own].dtype.kind in "iu" or _is_label_name(own)]
        scores = [own for own in beside if own not in labels and unused[own].dtype.kind == "f"]
        scores = [""] if boxes.shape[-1] == 5 else scores * (boxes.shape[-1] == 4)
        # Without classes, or with one row for each image, the outputs could be a regression.
        is_clear = "box" in name.lower() or (labels and boxes.shape[:-1] != (model.batch,))
        if scores and (model.is_stated or is_clear) and (labels or scores[0]):
            groups.append((name, scores[0], next(iter(labels), "")))
            unused = {own: x for own, x in unused.items() if own not in groups[-1]}
    if not groups:
        return None
    count = 1 if floats[groups[0][0]].ndim == 3 else model.batch
    return DetectorOutputs("lists", tuple(groups[:count])) if len(groups) >= count else None


def _is_label_name(name: str) -> bool:
    return any(word in name.lower() for word in ("label", "class", "cls")) and "score" not in name


def _queries(model: ModelDescription, floats: Feeds) -> DetectorOutputs | None:
    batched = sorted(
        (n for n in floats if floats[n].ndim == 3), key=lambda n: "box" not in n.lower()
    )
    pairs = [
        (boxes, scores)
        for boxes in batched
        for scores in batched
        if boxes != scores and floats[boxes].shape == (*floats[scores].shape[:2], 4)
    ]
    if not pairs or not floats[pairs[0][1]].size:
        return None
    boxes, name = min(pairs, key=lambda pair: (batched.index(pair[0]), "logits" not in pair[1]))
    scores, width = floats[name], floats[name].shape[2]
    # On noise, a "no object" class leads, whereas a sigmoid's logits are all far below zero.
    means = scores.mean((0, 1))
    chooses_last = width > 1 and means.argmax() == width - 1 and means[-1] > _NOTHING_FOUND
    known = width - len(model.labels) if model.labels else None
    activation: Literal["none", "sigmoid", "softmax"] = "sigmoid"
    if is_probability(scores):
        activation = "none"
    elif known == 1 or (known != 0 and chooses_last):
        activation = "softmax"
    nms_iou = (
        _NMS_IOU if scores.shape[1] > MOST_QUERIES or not _is_fractions(floats[boxes]) else None
    )
    names = ((boxes, name, ""),)
    return DetectorOutputs("queries", names, width, activation=activation, nms_iou=nms_iou)


def _one_array(model: ModelDescription, floats: Feeds) -> DetectorOutputs | None:
    for name, value in floats.items():
        names = ((name, "", ""),)
        if value.shape[-1] == 6 and (value.ndim == 3 or model.batch == 1):
            whole = np.array_equal(value[..., 5], np.rint(value[..., 5]))
            if whole and is_probability(value[..., 4]) and (model.is_stated or value.size > 6):
                return DetectorOutputs("rows", names)
        if value.ndim == 3 and (found := _grid(model, value, names)):
            return found
    return None


def _grid(
    model: ModelDescription, value: Array, names: tuple[tuple[str, ...], ...]
) -> DetectorOutputs | None:
    """YOLOv8 and later put the channels first. YOLOv5 and YOLOX put them last, with objectness."""
    readings = [(False, value), (True, value.swapaxes(1, 2))]
    readings = [own for own in readings if own[1].shape[2] > 4 and value.size]
    readings.sort(key=lambda own: (not is_probability(own[1][..., 4:]), own[1].shape[2]))
    if not readings:
        return None
    first, rows = readings[0]
    width, has_sigmoid = rows.shape[2] - 4, is_probability(rows[..., 4:])
    in_pixels = not _is_fractions(rows[..., :4])
    if not model.is_stated and not (has_sigmoid and in_pixels):
        return None
    objectness = width - len(model.labels) == 1 if model.labels else not first and width > 1
    return DetectorOutputs(
        *("grid", names, width, first),
        activation="none" if has_sigmoid else "sigmoid",
        objectness=objectness,
        nms_iou=_NMS_IOU if in_pixels or rows.shape[1] > MOST_QUERIES else None,
    )


def _with_box_format(found: DetectorOutputs, outputs: Feeds) -> DetectorOutputs:
    """Corners have x2 >= x1 and y2 >= y1 in every row, which centres and sizes seldom have."""
    boxes = np.concatenate([own[0] for own in found.images(outputs)])
    if found.is_sorted:  # rows of zeros are padding
        return replace(found, normalized=bool(boxes.any()) and _is_fractions(boxes))
    # YOLO and DETR give centres, so a few large boxes are not enough to conclude otherwise.
    is_conventional = found.layout == "grid" or _is_fractions(boxes)
    is_detr = found.names[0][0] == "pred_boxes"
    distinct = len(np.unique(boxes.round(2), axis=0))
    are_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and (
        not is_conventional or distinct >= _BOXES_TO_TELL_CORNERS
    )
    box_format: Literal["xyxy", "cxcywh"] = "xyxy" if are_corners and not is_detr else "cxcywh"
    return replace(found, box_format=box_format, normalized=_is_fractions(boxes))


def _is_fractions(boxes: Array) -> bool:
    return bool(np.abs(boxes).max(initial=0) <= _LARGEST_FRACTION)
