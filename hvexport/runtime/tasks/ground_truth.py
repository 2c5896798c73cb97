"""The labels of a set of samples, in the form that each task compares its results with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tensor_spec import Array

IGNORED = -1
"""The class of a pixel that no metric counts."""


@dataclass(frozen=True)
class TrueBoxes:
    """One image's objects. Each array has a row for each."""

    geometry: Geometry
    boxes: Array
    """(x1, y1, x2, y2) in the image's pixels."""
    labels: Array
    """The model's class indices."""
    is_crowd: Array


@dataclass(frozen=True)
class TrueMask:
    geometry: Geometry
    load: Callable[[], Array]
    """Reads the model's class index, or `IGNORED`, for each of the image's pixels."""


class LabelledSamples(Protocol):
    """Each method gives one entry per sample, or None if there are no labels of that kind.

    `classes` is the model's number of classes, and `names` are their names if it has any.
    """

    def class_indices(self, classes: int, names: Sequence[str] | None = None) -> Array | None: ...

    def label_sets(self, classes: int, names: Sequence[str] | None) -> Array | None:
        """A boolean matrix of samples by classes."""

    def true_boxes(
        self, classes: int | None, names: Sequence[str] | None
    ) -> Sequence[TrueBoxes] | None:
        """`classes` is None for a detector whose outputs do not show how many it has."""

    def true_masks(
        self, classes: int | None, names: Sequence[str] | None, ignore_index: int
    ) -> Sequence[TrueMask] | None:
        """`ignore_index` is the value that marks an unlabelled pixel in a mask file."""
