"""A build's calibration set and validation set, which never share an input."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from hvexport.data.coco import is_coco_json
from hvexport.data.dataset import Samples, open_samples
from hvexport.options.build import BuildOptions
from hvexport.quantize.table import Table, read_table
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.meter import Truths
from hvexport.runtime.tensor_spec import Feeds
from hvexport.sources.source import Source

_FEWEST_TO_CALIBRATE = 8
_MAX_HELD_OUT = 500
_SYNTHETIC = 16
_SYNTHETIC_SEED, _PROBE_SEED = 1000, 3000


@dataclass
class Datasets:
    batch: int
    calibration: Samples
    """For ranges, sensitivity ranking and tuning. Synthetic unless `calibration_is_real`."""
    validation: Samples
    """For the final accuracy check only. Synthetic unless `validation_is_real`."""
    calibration_is_real: bool
    validation_is_real: bool
    labels: Truths | None = None
    table: Table | None = None
    notes: list[str] = field(default_factory=list)

    def class_names(self, source: Source) -> list[str] | None:
        """The model's own, or else those in the validation labels if every class has one."""
        classes = source.task.label_count
        if source.labels or self.labels is None:
            return list(source.labels or ()) or None
        if not isinstance(self.labels[0], np.integer):
            return self.validation.category_names(classes) if classes else None
        names = dict(zip(self.labels, (i.label or "" for i in self.validation.items), strict=False))
        return [names[index] for index in sorted(names)] if len(names) == classes else None

    def batches(self, most: int | None = None, start: int = 0) -> Iterator[Feeds]:
        """Batches of the calibration set, or of its first `most` samples, from `start` on."""
        return (feeds for feeds, _ in self.calibration[start:most].batches(self.batch))


def scaling(source: Source) -> list[float]:
    """The part of the preprocessing that calibration depends on."""
    return [*source.preprocessing.mean, *source.preprocessing.std] if source.preprocessing else []


def open_datasets(source: Source, options: BuildOptions) -> Datasets:
    given, table, notes = options.calibration, None, []
    if (
        isinstance(given, str | os.PathLike)
        and Path(given).suffix.lower() == ".json"
        and not is_coco_json(given)
    ):
        table = read_table(Path(given), source.weights_hash, scaling(source))
        given = None
    calibration, validation = (
        None
        if own is None
        else open_samples(own, source.inputs, source.preprocessing, source.labels)
        for own in (given, options.val)
    )
    approximate = options.named_precisions != ("fp32",)
    needed = source.task.min_samples(options.budget) if source.trained else 1
    needed = needed if approximate else 1
    labels = None if validation is None else _labels(source, validation)
    if calibration is not None and validation is not None:
        total, calibration = len(calibration), calibration.without(validation).shuffled()
        if len(calibration) < total:
            notes.append(
                f"{total - len(calibration)} calibration images are in --val too: left out"
            )
        if len(calibration) < min(total, _FEWEST_TO_CALIBRATE):
            raise InputError(
                "the calibration images are in --val too, and validation needs different ones: "
                "give separate folders, or leave out --val to have some held out"
            )
    elif calibration is not None:
        if len(calibration) < needed + _FEWEST_TO_CALIBRATE:
            raise InputError(
                f"{len(calibration)} images are too few: give at least "
                f"{needed + _FEWEST_TO_CALIBRATE}, of which {needed} are held out for validation, "
                "or give --val"
            )
        labels = _labels(source, calibration.shuffled())
        held = max(needed, min(len(calibration) // 2, _MAX_HELD_OUT))
        held = min(held, len(calibration) - _FEWEST_TO_CALIBRATE)
        validation, labels = (
            calibration.shuffled()[:held],
            None if labels is None else labels[:held],
        )
        calibration = calibration.shuffled()[held:].without(validation)
        if not calibration:
            raise InputError("the calibration images are copies of one another: give more")
        notes.append(f"calibrated on {len(calibration)} images, and validated on {held} held out")
    if validation is not None and len(validation) < needed:
        raise InputError(
            f"{len(validation)} images are too few to measure agreement: give {needed}"
        )
    return Datasets(
        source.batch,
        calibration or _synthetic(source, _SYNTHETIC_SEED),
        validation or _synthetic(source, 2 * _SYNTHETIC_SEED),
        calibration is not None,
        validation is not None,
        labels,
        table,
        notes,
    )


def _labels(source: Source, samples: Samples) -> Truths | None:
    return source.task.read_labels(samples, source.labels) if source.trained else None


@dataclass(frozen=True)
class _Synthetic:
    source: Source
    seed: int
    name: str = "a synthetic image"
    label: str | None = None

    def load(self) -> Feeds:
        return self.source.sample(self.seed, batch=1)


def _synthetic(source: Source, seed: int) -> Samples:
    items = tuple(_Synthetic(source, seed + index) for index in range(_SYNTHETIC))
    return Samples(items, unbatched=[spec.name for spec in source.inputs if not spec.batched])


def probe_input(source: Source) -> Feeds:
    """The input whose activations a table records: one image, repeated to fill the batch."""
    return next(_synthetic(source, _PROBE_SEED)[:1].batches(source.batch))[0]
