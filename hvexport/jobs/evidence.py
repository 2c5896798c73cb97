"""Which inputs a build learns from, and which it is judged on. No input does both."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hvexport.capture.source import Source
from hvexport.graph.edit import Array
from hvexport.jobs.build_options import BuildOptions
from hvexport.quantize.table import Table, read_table
from hvexport.runtime.dataset import Samples, open_samples
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensors import Feeds

_FEWEST_TO_CALIBRATE = 8
_MOST_HELD_BACK = 500
_SYNTHETIC = 16
_SYNTHETIC_SEED, _PROBE_SEED = 1000, 3000


@dataclass
class Evidence:
    batch: int
    learning: Samples
    """For ranges, rankings and searches. Synthetic unless `photos_to_learn`."""
    judging: Samples
    """For the verdict alone. Synthetic unless `photos_to_judge`."""
    photos_to_learn: bool
    photos_to_judge: bool
    labels: Array | None = None
    table: Table | None = None
    notes: list[str] = field(default_factory=list)

    def class_names(self, classes: int) -> list[str] | None:
        """The labels' own names, if every class has one."""
        indices = [] if self.labels is None else self.labels.tolist()
        names = dict(zip(indices, (item.label or "" for item in self.judging.items), strict=False))
        return [names[index] for index in range(classes)] if 0 < len(names) == classes else None

    def batches(self, most: int | None = None) -> Iterator[Feeds]:
        """Of the learning set, or of its first `most` samples."""
        return (feeds for feeds, _ in self.learning[:most].batches(self.batch))


def scaling(source: Source) -> list[float]:
    """The part of the preprocessing that calibration depends on."""
    return [*source.preprocessing.mean, *source.preprocessing.std] if source.preprocessing else []


def gather_evidence(source: Source, options: BuildOptions) -> Evidence:
    given, table, notes = options.calibration, None, []
    if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() == ".json":
        table = read_table(Path(given), source.weights_hash, scaling(source))
        given = None
    learning, judging = (
        None
        if own is None
        else open_samples(own, source.inputs, source.preprocessing, source.labels)
        for own in (given, options.val)
    )
    approximate = options.named != ("fp32",)
    needed = options.budget.min_samples if source.trained and source.classes else 1
    needed = needed if approximate else 1
    labels = None if judging is None else _labels(source, judging)
    if learning is not None and judging is not None:
        total, learning = len(learning), learning.without(judging).shuffled()
        if len(learning) < total:
            notes.append(f"{total - len(learning)} calibration photos are in --val too: left out")
        if len(learning) < min(total, _FEWEST_TO_CALIBRATE):
            raise InputError(
                "the calibration photos are in --val too, and a verdict needs others: give "
                "separate folders, or leave out --val to have some held back"
            )
    elif learning is not None:
        if len(learning) < needed + _FEWEST_TO_CALIBRATE:
            raise InputError(
                f"{len(learning)} photos are too few: give at least "
                f"{needed + _FEWEST_TO_CALIBRATE}, of which {needed} are held back to judge on, "
                "or give --val"
            )
        labels = _labels(source, learning.shuffled())
        held = max(needed, min(len(learning) // 2, _MOST_HELD_BACK))
        held = min(held, len(learning) - _FEWEST_TO_CALIBRATE)
        judging, labels = learning.shuffled()[:held], None if labels is None else labels[:held]
        learning = learning.shuffled()[held:].without(judging)
        if not learning:
            raise InputError("the calibration photos are copies of one another: give more")
        notes.append(f"calibrated on {len(learning)} photos, and judged on {held} held back")
    if judging is not None and len(judging) < needed:
        raise InputError(f"{len(judging)} photos are too few to judge agreement: give {needed}")
    return Evidence(
        source.batch,
        learning or _synthetic(source, _SYNTHETIC_SEED),
        judging or _synthetic(source, 2 * _SYNTHETIC_SEED),
        learning is not None,
        judging is not None,
        labels,
        table,
        notes,
    )


def _labels(source: Source, samples: Samples) -> Array | None:
    if not source.trained or not source.classes:
        return None
    return samples.class_indices(source.classes, source.labels)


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
    """The input on which a table records the activations. It is one image at any batch size."""
    return next(_synthetic(source, _PROBE_SEED)[:1].batches(source.batch))[0]
