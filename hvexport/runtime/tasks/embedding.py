"""Embeddings: the cosine with the reference's vector, and the nearest neighbours that are kept."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import AGREEMENT, Column, ModelDescription, Request, Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.limits import Limit, at_least
from hvexport.runtime.tasks.meter import Meter, Metrics, Truths
from hvexport.runtime.tasks.results import Vector
from hvexport.runtime.tensor_spec import Array, Feeds

_NAME = re.compile(r"embed|pooler|descriptor", re.IGNORECASE)
_MIN_WIDTH = 8  # a shorter unit vector is more often a direction or a quaternion
_NEIGHBOURS, _FEWEST_IMAGES = 5, 8
_MOST_IMAGES = 2000  # the search for neighbours is quadratic


@dataclass(frozen=True)
class Embedding(Task):
    name: ClassVar[str] = "embedding"
    needs: ClassVar[str] = "a float output with one vector for each image"
    settings: ClassVar[tuple[str, ...]] = ("output",)
    metric_names: ClassVar[tuple[str, ...]] = ("agreement", "cosine", "lowest_cosine")
    columns: ClassVar[Mapping[str, Column]] = {**AGREEMENT, "cosine": Column("cosine", ".4f")}
    default_agreement: ClassVar[float] = 0.9

    output: str = ""

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Embedding | None":
        widths = model.widths
        names = sorted(widths, key=lambda name: (not _NAME.search(name), -widths[name]))
        if model.is_stated:
            stacks = [n for n, x in model.outputs.items() if x.shape[:1] == (model.batch,)]
            wanted = model.settings.get("output")
            names = [name for name in names + stacks if wanted in (None, name)]
        elif len(names) != 1 or model.labels or model.is_classifier or not _fits(model, names[0]):
            return None
        return cls(scores=(names[0],), output=names[0]) if names else None

    def min_samples(self, budget: Budget) -> int:
        return _FEWEST_IMAGES

    def meter(self) -> Meter:
        return _NeighbourMeter(self)

    def decode(self, outputs: Feeds, request: Request) -> Vector:
        return Vector(self.vectors(outputs)[request.row].copy())

    def vectors(self, outputs: Feeds) -> Array:
        rows = np.atleast_2d(outputs[self.output])
        return rows.reshape(len(rows), -1)


def _fits(model: ModelDescription, name: str) -> bool:
    if _NAME.search(name) or model.widths[name] < _MIN_WIDTH:
        return bool(_NAME.search(name))
    rows = model.rows(name)
    is_unit = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-4)
    # A softmax that is sure of one class has unit length too.
    return bool(rows.size and is_unit and not np.allclose(rows.sum(1), 1, atol=0.01))


class _NeighbourMeter(Meter):
    """A cosine can be near 1 although a search is ruined, if all vectors share a large part."""

    def __init__(self, task: Embedding) -> None:
        self._task = task
        self._cosines: list[float] = []
        self._got: list[Array] = []
        self._expected: list[Array] = []

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        own, reference = (_unit(self._task.vectors(outputs)) for outputs in (got, expected))
        cosines = np.where((own == reference).all(1), 1, (own * reference).sum(1))
        self._cosines += cosines.clip(-1, 1).tolist()
        if len(self._got) < _MOST_IMAGES:
            self._got.extend(own)
            self._expected.extend(reference)

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        cosine = float(np.mean(self._cosines))
        metrics: Metrics = {"cosine": cosine, "lowest_cosine": min(self._cosines)}
        limits = [at_least("mean cosine", cosine, budget.min_cosine, ".4f")]
        if len(self._got) >= _FEWEST_IMAGES:
            kept = _neighbours_kept(np.array(self._got), np.array(self._expected))
            metrics["agreement"] = share = float(kept.mean())
            least, one_change = self._task.min_agreement(budget), bool((~kept).sum() == 1)
            limits.append(at_least("neighbour agreement", share, least, excused=one_change))
        return metrics, limits


def _neighbours_kept(got: Array, expected: Array) -> Array:
    """Whether each of an image's k nearest neighbours is among the reference's 2k nearest.

    The wider list keeps a near tie for the last place from counting as a change.
    """
    count = min(_NEIGHBOURS, len(got) // _FEWEST_IMAGES)
    own, reference = got @ got.T, expected @ expected.T
    for similarities in (own, reference):
        np.fill_diagonal(similarities, -np.inf)
    nearest = np.argsort(-own, axis=1)[:, :count]
    cutoff = np.sort(reference, axis=1)[:, -2 * count, None]
    return np.asarray(np.take_along_axis(reference, nearest, axis=1) >= cutoff - 1e-9)


def _unit(rows: Array) -> Array:
    wide = rows.astype(np.float64)
    return np.asarray(wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-30))
