"""Semantic segmentation: pixel agreement, each class's IoU with the reference's mask, and mIoU."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import AGREEMENT, Column, ModelDescription, Request, Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import IGNORED, LabelledSamples, TrueMask
from hvexport.runtime.tasks.limits import Limit, at_least, loss_within
from hvexport.runtime.tasks.masks import resize_label_map, resize_logits
from hvexport.runtime.tasks.meter import Meter, Metrics, Truths
from hvexport.runtime.tasks.results import Mask
from hvexport.runtime.tasks.scores import is_probability
from hvexport.runtime.tensor_spec import Array, Feeds

_NAME = re.compile(r"logit|seg|^out$", re.IGNORECASE)  # torchvision's segmenters return "out"
_MOST_CLASSES = 1 << 16
# A class with fewer pixels than this over all images, or in one image only, is a chance result.
_FEWEST_PIXELS = 64


@dataclass(frozen=True)
class Segmentation(Task):
    name: ClassVar[str] = "segmentation"
    needs: ClassVar[str] = "logits of shape (batch, classes, height, width), or a label map"
    settings: ClassVar[tuple[str, ...]] = ("output", "ignore_index", "reduce_labels", "threshold")
    metric_names: ClassVar[tuple[str, ...]] = (
        "agreement", "iou", "worst_class", "worst_class_iou", "miou", "reference_miou",
    )  # fmt: skip
    columns: ClassVar[Mapping[str, Column]] = {
        **AGREEMENT,
        "iou": Column("IoU", ".1%"),
        "miou": Column("mIoU", ".1%"),
    }
    default_iou: ClassVar[float] = 0.8

    output: str = ""
    classes: int | None = None
    """None for a label map, which does not show how many there are."""
    channels_last: bool = False
    threshold: float = 0.0
    """For an output of one channel, the value above which a pixel is of class 1."""
    ignore_index: int = 255
    reduce_labels: bool = False
    """Whether 0 is unlabelled in the mask files and the classes start at 1, as in ADE20K."""

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Segmentation | None":
        maps = {
            name: value
            for name, value in model.outputs.items()
            if value.ndim in (3, 4) and len(value) == model.batch and value.size
            if model.settings.get("output") in (None, name)
        }
        shown = [name for name, value in maps.items() if _is_clearly_a_mask(name, value, model)]
        if not model.is_stated and (not shown or model.widths):
            if len(model.outputs) == 1 and any(value.ndim == 4 for value in maps.values()):
                model.notes.append("if the output is a mask, give --task segmentation")
            return None
        if not (names := shown or sorted(maps, key=lambda name: -maps[name].size)):
            return None
        name, value = names[0], maps[names[0]]
        if value.dtype.kind != "f":
            return cls(output=name) if value.ndim == 3 or value.shape[1] == 1 else None
        last = value.ndim == 4 and value.shape[1] != len(model.labels) == value.shape[3]
        channels = 1 if value.ndim == 3 else value.shape[3 if last else 1]
        has_sigmoid = channels == 1 and all(is_probability(own[name]) for own in model.runs)
        # One channel has no other to be compared with, so an offset must not hide its error.
        return cls(
            scores=(name,) if channels > 1 else (),
            output=name,
            classes=max(channels, 2),
            channels_last=last,
            threshold=0.5 * has_sigmoid,
        )

    @property
    def label_count(self) -> int | None:
        return self.classes

    @property
    def crop_mode(self) -> str:
        return "squash"

    def read_labels(
        self, samples: LabelledSamples, names: Sequence[str] | None
    ) -> Sequence[TrueMask] | None:
        if not self.reduce_labels:
            return samples.true_masks(self.classes, names, self.ignore_index)
        classes, names = self.classes and self.classes + 1, names and ["background", *names]
        masks = samples.true_masks(classes, names, self.ignore_index)
        return masks and [replace(mask, load=partial(_reduced, mask)) for mask in masks]

    def meter(self) -> Meter:
        return _MaskMeter(self)

    def differences(self, got: Feeds, expected: Feeds, images: int) -> list[float]:
        return list(map(float, (self.label_maps(got) != self.label_maps(expected)).mean((1, 2))))

    def decode(self, outputs: Feeds, request: Request) -> Mask:
        mask = self.mask(outputs, request.row, request.geometry)
        pixels = np.bincount(mask[mask >= 0])
        order = np.argsort(-pixels, kind="stable")[: np.count_nonzero(pixels)]
        return Mask(order, request.labels(order), pixels[order] / mask.size, mask)

    def label_maps(self, outputs: Feeds) -> Array:
        """The class of each cell of the output, as (batch, height, width)."""
        values = self._channels_first(outputs)
        if values.dtype.kind != "f":
            return values[:, 0].astype(np.int64).clip(IGNORED, _MOST_CLASSES)
        return np.asarray(values.argmax(1))

    def mask(self, outputs: Feeds, row: int, geometry: Geometry) -> Array:
        if (values := self._channels_first(outputs)).dtype.kind != "f":
            return resize_label_map(self.label_maps(outputs)[row], geometry)
        return resize_logits(values[row].clip(-1e30, 1e30), geometry)

    def _channels_first(self, outputs: Feeds) -> Array:
        """A single float channel gets a constant one before it, so that argmax thresholds it."""
        values = outputs[self.output]
        values = np.moveaxis(values, 3, 1) if self.channels_last else values
        values = values[:, None] if values.ndim == 3 else values
        if values.dtype.kind == "f" and values.shape[1] == 1:
            values = np.concatenate([np.full_like(values, self.threshold), values], axis=1)
        return values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values


def _is_clearly_a_mask(name: str, value: Array, model: ModelDescription) -> bool:
    """Feature maps, heat maps and depth maps have the shape of logits too."""
    if value.dtype.kind != "f":
        is_map = value.ndim == 3 or value.shape[1] == 1
        return is_map and min(value.shape[-2:]) > 4 and len(model.outputs) == 1
    # Mask2Former's channels are queries, whose classes are in another output.
    has_queries = any(
        x.ndim == 3 and x.shape[:2] == value.shape[:2] for x in model.outputs.values()
    )
    is_map = value.ndim == 4 and min(value.shape[1:]) > 1 and not has_queries
    return is_map and (value.shape[1] == len(model.labels) or bool(_NAME.search(name)))


def _reduced(mask: TrueMask) -> Array:
    return np.asarray(np.maximum(mask.load().astype(np.int32) - 1, IGNORED))


class _Overlap:
    """For each class, its pixels in two masks of the same images."""

    def __init__(self) -> None:
        self.both: Counter[int] = Counter()
        self.first: Counter[int] = Counter()
        self.second: Counter[int] = Counter()
        self.images: Counter[int] = Counter()

    def add(self, first: Array, second: Array) -> None:
        ones, others = _pixels(first), _pixels(second)
        self.first.update(ones)
        self.second.update(others)
        self.both.update(_pixels(first[first == second]))
        self.images.update(ones.keys() | others.keys())

    def union(self, index: int) -> int:
        return self.first[index] + self.second[index] - self.both[index]

    def iou(self, index: int) -> float:
        return self.both[index] / self.union(index)


def _pixels(mask: Array) -> dict[int, int]:
    counts = np.bincount(mask[mask >= 0])
    return {int(index): int(counts[index]) for index in np.flatnonzero(counts)}


class _MaskMeter(Meter):
    def __init__(self, task: Segmentation) -> None:
        self._task = task
        self._between, self._own, self._reference = _Overlap(), _Overlap(), _Overlap()
        self._images = self._cells = self._agreed = 0

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        for own, reference in zip(*map(self._task.label_maps, (got, expected)), strict=True):
            self._between.add(own, reference)
            self._images, self._cells = self._images + 1, self._cells + own.size
            self._agreed += int(np.count_nonzero(own == reference))
        for row, truth in enumerate(() if truths is None else truths):
            labelled = (true := truth.load()) != IGNORED
            for overlap, outputs in ((self._own, got), (self._reference, expected)):
                overlap.add(self._task.mask(outputs, row, truth.geometry)[labelled], true[labelled])

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        agreement, between = self._agreed / self._cells, self._between
        metrics: Metrics = {"agreement": agreement}
        limits = [at_least("pixel agreement", agreement, self._task.min_agreement(budget))]
        ious = {
            index: between.iou(index)
            for index, images in sorted(between.images.items())
            if images >= min(2, self._images) and between.union(index) >= _FEWEST_PIXELS
        }
        if ious:
            mean, worst = float(np.mean(list(ious.values()))), min(ious, key=ious.__getitem__)
            metrics |= {"iou": mean, "worst_class": worst, "worst_class_iou": ious[worst]}
            least = self._task.min_iou(budget)
            limits.append(at_least("mean IoU with the reference", mean, least))
            # Among many classes, one that vanishes hardly moves the mean.
            limits.append(at_least(f"IoU of class {worst}", ious[worst], least / 2))
        if classes := list(self._own.second):
            own, reference = (
                float(np.mean([overlap.iou(index) for index in classes]))
                for overlap in (self._own, self._reference)
            )
            metrics |= {"miou": own, "reference_miou": reference}
            limits.append(loss_within("mIoU", reference - own, budget.max_metric_loss))
        return metrics, limits
