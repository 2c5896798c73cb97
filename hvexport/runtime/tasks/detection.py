"""Object detection: boxes matched with the reference's in any order, and mAP."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import AGREEMENT, Aligned, Column, ModelDescription, Request, Task
from hvexport.runtime.tasks.boxes import SAME_OBJECT_IOU, Detections, match, paired_overlaps
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.coco_map import coco_map
from hvexport.runtime.tasks.detector_outputs import MOST_QUERIES, DetectorOutputs, recognise_outputs
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import LabelledSamples, TrueBoxes
from hvexport.runtime.tasks.limits import Limit, at_least, loss_within
from hvexport.runtime.tasks.meter import Meter, Metrics, Truths
from hvexport.runtime.tasks.queries import query_order
from hvexport.runtime.tasks.results import Boxes
from hvexport.runtime.tensor_spec import Array, Feeds

CONFIDENT = 0.3
"""The score from which a box is shown, and from which its loss counts."""
_THRESHOLD_MARGIN = 0.05
_MOST_COMPARED = 1000


@dataclass(frozen=True)
class Detection(DetectorOutputs, Task):
    name: ClassVar[str] = "detection"
    needs: ClassVar[str] = (
        "class scores and boxes as in DETR, one array as in YOLO, or boxes, scores and labels"
    )
    settings: ClassVar[tuple[str, ...]] = (
        "box_format", "normalized", "activation", "objectness", "nms_iou",
    )  # fmt: skip
    metric_names: ClassVar[tuple[str, ...]] = (
        "agreement", "iou", "boxes", "missed_boxes", "new_boxes", "map", "reference_map",
    )  # fmt: skip
    columns: ClassVar[Mapping[str, Column]] = {
        **AGREEMENT,
        "iou": Column("IoU", ".1%"),
        "map": Column("mAP", ".1%"),
    }
    default_agreement: ClassVar[float] = 0.95

    def __str__(self) -> str:
        parts = [f"{self.box_format} boxes in {'fractions' if self.normalized else 'pixels'}"]
        parts += [f"{self.activation} scores"] * (self.activation != "none")
        parts += ["objectness"] * self.objectness
        parts += [f"NMS at IoU {self.nms_iou:g}"] if self.nms_iou is not None else []
        return f"{super().__str__()}: {', '.join(parts)}"

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Detection | None":
        if (found := recognise_outputs(model)) is None:
            return None
        scores = found.names[0][1:2] if found.layout == "queries" else ()
        doubt = None
        if not found.is_sorted and not model.settings:
            doubt = "how to decode it was read from its outputs: --task-arg changes that"
        return cls(scores=scores, doubt=doubt, **asdict(found))

    @property
    def label_count(self) -> int | None:
        return self.classes

    @property
    def crop_mode(self) -> str:
        """YOLO is trained on letterboxed images, and DETR on images that fill the input."""
        return "letterbox" if self.layout in ("grid", "rows") else "squash"

    def read_labels(
        self, samples: LabelledSamples, names: Sequence[str] | None
    ) -> Sequence[TrueBoxes] | None:
        return samples.true_boxes(self.classes, names)

    def meter(self) -> Meter:
        return _BoxMeter(self)

    def reorder(self, got: Feeds, expected: Feeds) -> Feeds:
        if not (names := self._outputs_by_query(got, expected)):
            return got
        pairs = zip(self.images(got), self.images(expected), strict=True)
        orders = np.stack([query_order(own[:2], other[:2]) for own, other in pairs])
        return got | {name: got[name][np.arange(len(orders))[:, None], orders] for name in names}

    def _outputs_by_query(self, got: Feeds, expected: Feeds) -> list[str]:
        """The outputs of shape (batch, queries, ...), unless the head is dense or they differ."""
        shapes, others = ({name: x.shape for name, x in own.items()} for own in (expected, got))
        if self.layout != "queries" or self.nms_iou is not None or shapes != others:
            return []
        leading = shapes[self.names[0][0]][:-1]
        fits = 0 < leading[1] <= MOST_QUERIES
        return [name for name, shape in shapes.items() if fits and shape[:2] == leading]

    def _align_queries(self, got: Feeds, expected: Feeds, names: list[str]) -> Aligned:
        """Leaves out each query whose box has moved elsewhere, and counts it by its score."""
        got, kept, unmatched, total = self.reorder(got, expected), [], 0.0, 0.0
        for own, other in zip(self.decoded(got), self.decoded(expected), strict=True):
            kept.append(paired_overlaps(own[0], other[0]) >= SAME_OBJECT_IOU)
            scores = np.nan_to_num(own[1].max(1) + other[1].max(1))
            unmatched, total = unmatched + scores[~kept[-1]].sum(), total + scores.sum()
        rows = np.stack(kept)
        for name in names:  # a NaN or an infinity stays, so that it is reported
            rows |= ~np.isfinite(got[name]).reshape(*rows.shape, -1).all(2)
        sides = (own | {n: own[n][rows][None] for n in names} for own in (got, expected))
        return Aligned(next(sides), next(sides), float(unmatched), float(total))

    def align(self, got: Feeds, expected: Feeds) -> Aligned:
        """Keeps the matched rows, also of other outputs with a row for each box, such as masks."""
        if by_query := self._outputs_by_query(got, expected):
            return self._align_queries(got, expected, by_query)
        if not self.is_sorted or got.keys() != expected.keys():
            return Aligned(got, expected)
        pairs = list(zip(self.objects(got), self.objects(expected), strict=True))
        matches = [match(*pair) for pair in pairs]
        unmatched = sum(map(_unmatched_weight, pairs, matches))
        total = sum(float(own.scores.sum()) for pair in pairs for own in pair)
        sides = [dict(got), dict(expected)]
        for number, names in enumerate(self.names):
            others = {name for own in self.names if own != names for name in own}
            shapes = [own[names[0]].shape[:-1] for own in (got, expected)]
            for name in expected.keys() - others:
                arrays = got[name], expected[name]
                if name in names or _has_row_per_box(arrays, shapes, len(self.names)):
                    for side, array in enumerate(arrays):
                        stack = array if len(shapes[side]) == 2 else array[None]
                        kept = (own[matches[number + n][side]] for n, own in enumerate(stack))
                        sides[side][name] = np.concatenate(list(kept))
                elif arrays[0].size == len(pairs) and arrays[0].dtype.kind in "iu":
                    sides[0][name] = arrays[1]  # the number of boxes, which `unmatched` covers
        return Aligned(sides[0], sides[1], unmatched, total)

    def differences(self, got: Feeds, expected: Feeds, images: int) -> list[float]:
        found = []
        for pair in zip(self.objects(got), self.objects(expected), strict=True):
            _, columns, ious = matched = match(*pair)
            moved = float(((1 - ious) * pair[1].scores[columns] ** 2).sum())
            # A plain sum would always pick the most crowded images.
            crowd = 1 + float(pair[1].scores.sum())
            found.append((_unmatched_weight(pair, matched) + moved) / crowd)
        return found

    def describe(self, metrics: Metrics, samples: int) -> str | None:
        if metrics.get("boxes") is None:
            return None
        missed, new = metrics["missed_boxes"], metrics["new_boxes"]
        return f"of {metrics['boxes']} confident boxes {missed} are missed, and {new} are new"

    def decode(self, outputs: Feeds, request: Request) -> Boxes:
        found = self.in_image(self.objects(outputs)[request.row], request.geometry).best()
        found = found[
            found.scores >= (CONFIDENT if request.threshold is None else request.threshold)
        ]
        return Boxes(found.labels, request.labels(found.labels), found.scores, found.boxes)

    def in_image(self, found: Detections, geometry: Geometry) -> Detections:
        """Boxes are cut at the image's edge only where the input holds padding beyond it."""
        scale = np.tile(geometry.input[::-1], 2) if self.normalized else 1
        boxes = geometry.boxes_in_image(found.boxes * scale)
        if geometry.resized != geometry.input:
            boxes = boxes.clip(0, np.tile(geometry.image[::-1], 2))
        return Detections(boxes, found.scores, found.labels)


def _has_row_per_box(arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]], sets: int) -> bool:
    fits = all(x.shape[: len(shape)] == shape for x, shape in zip(arrays, shapes, strict=True))
    return fits and (sets == 1 or arrays[0].shape != arrays[1].shape)


def _unmatched_weight(pair: Sequence[Detections], matched: Sequence[Array]) -> float:
    """How far the scores of the unmatched boxes are above the lowest, where the list was cut."""
    lowest = min(float(own.scores.min(initial=CONFIDENT)) for own in pair)
    left = (np.delete(own.scores, rows) for own, rows in zip(pair, matched, strict=False))
    return sum(float((scores - lowest).sum()) for scores in left)


class _BoxMeter(Meter):
    def __init__(self, task: Detection) -> None:
        self._task = task
        self._pairs: list[tuple[Detections, Detections]] = []
        self._truths: list[TrueBoxes] = []

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        pairs = zip(self._task.objects(got), self._task.objects(expected), strict=True)
        kept = [(a.best(_MOST_COMPARED), b.best(_MOST_COMPARED)) for a, b in pairs]
        self._pairs += kept if truths is None else kept[: len(truths)]
        self._truths.extend(() if truths is None else truths)

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        """A single missed or new box never fails the agreement."""
        (confident, clear), ious = self._score_levels(), list[float]()
        counts, unmatched = np.zeros(2, int), np.zeros(2, int)
        for pair in self._pairs:
            *rows, overlap = match(*pair)
            for side, own in enumerate(pair):
                counts[side] += (own.scores >= confident).sum()
                unmatched[side] += (np.delete(own.scores, rows[side]) >= clear).sum()
            ious += overlap[pair[1].scores[rows[1]] >= confident].tolist()
        new, missed = unmatched.tolist()
        agreement = float(1 - unmatched.sum() / max(counts.sum(), 1))
        metrics: Metrics = {"agreement": agreement, "boxes": int(counts[1])}
        metrics |= {"missed_boxes": missed, "new_boxes": new}
        least = self._task.min_agreement(budget)
        limits = [at_least("box agreement", agreement, least, excused=missed + new == 1)]
        if ious:
            metrics["iou"] = float(np.mean(ious))
            least = self._task.min_iou(budget)
            limits.append(at_least("mean IoU with the reference", metrics["iou"], least))
        reached, reference = map(self._mean_average_precision, (0, 1))
        if reached is not None and reference is not None:
            metrics |= {"map": reached, "reference_map": reference}
            limits.append(loss_within("mAP", reference - reached, budget.max_metric_loss))
        return metrics, limits

    def _score_levels(self) -> tuple[float, float]:
        """The score from which a box counts, and that from which it must have a match.

        The first is lower for a model whose scores are all low, so that some boxes always count.
        The second is higher for a model with its own threshold, which any rounding may cross.
        """
        scores = np.concatenate([reference.scores for _, reference in self._pairs])
        if not len(scores):
            return CONFIDENT, CONFIDENT
        lowest, highest = float(scores.min()), float(scores.max())
        confident = min(CONFIDENT, (lowest + highest) / 2)
        margin = min(_THRESHOLD_MARGIN, (highest - lowest) / 4) * self._task.is_sorted
        return confident, max(confident, lowest + margin)

    def _mean_average_precision(self, side: int) -> float | None:
        if not self._truths:
            return None
        located = zip(self._pairs, self._truths, strict=True)
        found = [self._task.in_image(pair[side], truth.geometry) for pair, truth in located]
        return coco_map(found, self._truths)
