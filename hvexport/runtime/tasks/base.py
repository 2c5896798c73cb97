"""The Task interface: what a model's outputs mean, and which metrics its users care about."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tensor_spec import Array, Feeds

Metrics = dict[str, Any]
"""A task's metrics by name. Those of the reference start with `reference_`."""


class Column(NamedTuple):
    """A metric that tables show. `style` is a format specification."""

    heading: str
    style: str


@dataclass(frozen=True)
class ModelDescription:
    """What is known of a model when its task is chosen."""

    outputs: Feeds
    """For one synthetic batch."""
    run_another: Callable[[int], Feeds]
    """The outputs for another synthetic batch, given a seed."""
    batch: int
    labels: Sequence[str]
    is_classifier: bool
    """Whether the model's source says so."""
    notes: list[str] = field(default_factory=list)


class LabelledSamples(Protocol):
    def class_indices(self, classes: int, names: Sequence[str] | None = None) -> Array | None: ...


@dataclass(frozen=True)
class ClassScore:
    index: int
    label: str
    probability: float


class Meter:
    """Accumulates a task's metrics, batch by batch. This one has none."""

    def add(
        self, got: Mapping[str, Array], expected: Mapping[str, Array], labels: Array | None
    ) -> None:
        pass

    def result(self, budget: Budget) -> tuple[Metrics, list[str]]:
        """The metrics, and a sentence for each limit that they miss."""
        return {}, []


@dataclass(frozen=True)
class Task:
    """The base class of all tasks, and the default task, which treats outputs as raw tensors.

    A bundle stores a task's name and its fields.
    """

    name: ClassVar[str] = "tensor"
    metric_names: ClassVar[tuple[str, ...]] = ()
    columns: ClassVar[Mapping[str, Column]] = {}

    scores: tuple[str, ...] = ()
    """The outputs whose error is measured as that of class scores."""

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Task | None":
        """The task for this model, or None if its outputs do not fit."""
        return cls()

    @property
    def label_count(self) -> int | None:
        """How many class names the model has."""
        return None

    def min_samples(self, budget: Budget) -> int:
        """The smallest validation set on which a reduced precision can be held to `budget`."""
        return 1

    def read_labels(self, samples: LabelledSamples, names: Sequence[str] | None) -> Array | None:
        """The ground truth of each sample, if there is any."""
        return None

    def meter(self) -> Meter:
        return Meter()

    def estimate_budget_used(
        self, got: Sequence[Feeds], expected: Sequence[Feeds], budget: Budget
    ) -> float:
        """The fraction of the task's accuracy budget that other images are likely to use.

        It guides the precision search. `got` may cover only the first few batches.
        """
        return 0.0

    def describe(self, metrics: Metrics, samples: int) -> str | None:
        """A sentence on a candidate's metrics, beyond what its row in the table shows."""
        return None

    def sample_size_warning(self, metrics: Metrics, samples: int, budget: Budget) -> str | None:
        """A warning if there are too few samples to check the limits."""
        return None

    def decode(
        self, outputs: Feeds, row: int, labels: Sequence[str] | None, top: int
    ) -> list[ClassScore]:
        """The `top` predictions for one sample of a batch. Raises `ValueError` if they are NaN."""
        return []
