"""The Task interface: what a model's outputs mean, and which metrics its users care about."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hvexport.runtime.records import NOT_STORED
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import LabelledSamples
from hvexport.runtime.tasks.meter import Meter, MetricFunction, Metrics, Truths, UserMeter
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.tasks.results import Result
from hvexport.runtime.tensor_spec import Array, Feeds

_SAMPLES_TO_RECOGNISE = 8
_FEW_SAMPLES = 30


class Column(NamedTuple):
    """A metric that tables show. `style` is a format specification."""

    heading: str
    style: str


AGREEMENT = {"agreement": Column("agreement", ".1%")}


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
    """Whether the model comes from a library of classifiers."""
    notes: list[str] = field(default_factory=list)
    is_stated: bool = False
    """Whether the user or the model's source named the task that is being tried."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """The task's settings that they gave."""

    @cached_property
    def runs(self) -> list[Feeds]:
        """The outputs for enough synthetic batches to show their spread."""
        seeds = range(1, _SAMPLES_TO_RECOGNISE // self.batch)
        return [self.outputs, *map(self.run_another, seeds)]

    @property
    def widths(self) -> dict[str, int]:
        """The length of each float output that is one vector for each image."""
        alone = self.batch == 1 and len(self.outputs) == 1
        return {
            name: value.shape[-1]
            for name, value in self.outputs.items()
            if value.dtype.kind == "f"
            if value.shape[:-1] == (self.batch,) or (value.ndim == 1 and alone)
        }

    def rows(self, name: str) -> Array:
        """One of those vectors for each synthetic image. It is empty if their lengths vary."""
        if len({own[name].shape for own in self.runs}) > 1:
            return np.zeros((0, 0))
        return np.concatenate([np.atleast_2d(own[name]) for own in self.runs])


@dataclass(frozen=True)
class Aligned:
    """Two sets of outputs whose rows correspond, and how much of each had no counterpart."""

    got: Feeds
    expected: Feeds
    unmatched: float = 0.0
    total: float = 0.0


@dataclass(frozen=True)
class Request:
    """Which image of a batch to decode, and how."""

    row: int
    geometry: Geometry
    names: Sequence[str] | None = None
    threshold: float | None = None

    def labels(self, class_ids: Array) -> list[str]:
        names = self.names or ()
        return [names[n] if 0 <= n < len(names) else f"class {n}" for n in class_ids.tolist()]


@dataclass(frozen=True)
class Task:
    """The base class of all tasks, and the default task, which treats outputs as raw tensors.

    A bundle stores a task's name and its fields.
    """

    name: ClassVar[str] = "tensor"
    needs: ClassVar[str] = ""
    """The outputs that the task can read, for an error message."""
    settings: ClassVar[tuple[str, ...]] = ()
    """The fields that the user may set."""
    metric_names: ClassVar[tuple[str, ...]] = ("metric", "reference_metric")
    columns: ClassVar[Mapping[str, Column]] = {"metric": Column("metric", ".4g")}
    default_agreement: ClassVar[float] = 0.97
    default_iou: ClassVar[float] = 0.9

    scores: tuple[str, ...] = ()
    """The outputs whose error is measured as that of class scores."""
    _: KW_ONLY
    doubt: str | None = None
    """If the outputs could be read in another way, what was assumed and how to change it."""
    metric: str | None = None
    """The name of the user's own metric. A bundle never holds its code."""
    metric_function: MetricFunction | None = field(default=None, compare=False, metadata=NOT_STORED)

    def __str__(self) -> str:
        return self.name + (f" ({self.doubt})" if self.doubt else "")

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Task | None":
        """The task for this model, or None if its outputs do not show that it is this one."""
        return cls()

    @property
    def setting_values(self) -> dict[str, Any]:
        """With these, the same task can be chosen again for the exported model."""
        return {name: getattr(self, name) for name in self.settings}

    @property
    def label_count(self) -> int | None:
        """How many class names the model has."""
        return None

    @property
    def crop_mode(self) -> str | None:
        """The default resizing, for a task whose result must cover the whole image."""
        return None

    def with_metric(self, function: MetricFunction | None) -> "Task":
        if function is None:
            return self
        return replace(
            self, metric=getattr(function, "__name__", "metric"), metric_function=function
        )

    def min_agreement(self, budget: Budget) -> float:
        return self.default_agreement if budget.min_agreement is None else budget.min_agreement

    def min_iou(self, budget: Budget) -> float:
        return self.default_iou if budget.min_iou is None else budget.min_iou

    def with_defaults(self, budget: Budget) -> Budget:
        """For a bundle to store, so that its limits stay the same in later releases."""
        return replace(
            budget, min_agreement=self.min_agreement(budget), min_iou=self.min_iou(budget)
        )

    def min_samples(self, budget: Budget) -> int:
        """The smallest validation set on which a reduced precision can be held to `budget`."""
        return 1

    def read_labels(self, samples: LabelledSamples, names: Sequence[str] | None) -> Truths | None:
        """The ground truth of each sample, if there is any."""
        return None

    def meter(self) -> Meter:
        return Meter()

    def meters(self) -> list[Meter]:
        """The task's own meter, and one for the user's metric if there is one."""
        if self.metric and self.metric_function:
            return [self.meter(), UserMeter(self.metric, self.metric_function)]
        return [self.meter()]

    def reorder(self, got: Feeds, expected: Feeds) -> Feeds:
        """`got` with its rows in the expected order, where their order has no meaning."""
        return got

    def align(self, got: Feeds, expected: Feeds) -> Aligned:
        """Pairs up the rows of outputs whose order and number a reduced precision may change."""
        return Aligned(got, expected)

    def differences(self, got: Feeds, expected: Feeds, images: int) -> list[float]:
        """A number for each image of a batch, which is larger the more its result changed."""
        pairs = [(batch_row(got, n, images), batch_row(expected, n, images)) for n in range(images)]
        return [max(relative_error(a[name], b[name]) for name in b) for a, b in pairs]

    def estimate_budget_used(
        self, got: Sequence[Feeds], expected: Sequence[Feeds], budget: Budget
    ) -> float:
        """The fraction of the task's accuracy budget that other images are likely to use.

        It guides the precision search. `got` may cover only the first few batches.
        """
        return max(budget_used(meter, got, expected, budget) for meter in self.meters())

    def describe(self, metrics: Metrics, samples: int) -> str | None:
        """A sentence on a candidate's metrics, beyond what its row and its limits show."""
        return None

    def sample_size_warning(self, metrics: Metrics, samples: int, budget: Budget) -> str | None:
        """A warning if there are too few samples to check the limits."""
        if metrics.get("agreement") is None or samples >= _FEW_SAMPLES:
            return None
        return f"the metrics are from only {samples} of your images: give {_FEW_SAMPLES} or more"

    def decode(self, outputs: Feeds, request: Request) -> Result:
        """The result for one image of a batch, in that image's own pixels."""
        return Result()


def budget_used(
    meter: Meter, got: Sequence[Feeds], expected: Sequence[Feeds], budget: Budget
) -> float:
    for own, reference in zip(got, expected, strict=False):
        meter.add(own, reference, None)
    return max((limit.used for limit in meter.result(budget)[1]), default=0.0)


def batch_row(outputs: Feeds, row: int, images: int) -> Feeds:
    """One image's part of each output that has a batch axis, and the whole of any other."""
    return {
        name: x[row : row + 1] if x.shape[:1] == (images,) else x for name, x in outputs.items()
    }
