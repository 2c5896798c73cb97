"""Comparing a model's outputs with the reference's. Rates are fractions, never percentages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hvexport.runtime.errors import InputError
from hvexport.runtime.records import FLATTENED
from hvexport.runtime.tasks.base import Meter, Metrics, Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.output_error import OutputError
from hvexport.runtime.tasks.registry import HasMetrics, no_metrics
from hvexport.runtime.tensor_spec import Array

_OF_REFERENCE = "reference_"


@dataclass(frozen=True)
class Accuracy(HasMetrics):
    error: float
    """The worst of `errors`, which has one for each output."""
    samples: int
    errors: dict[str, float] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=no_metrics, metadata=FLATTENED)
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures


def reference_metrics(accuracies: Iterable[Accuracy | None], prefix: str = "") -> Metrics:
    """The reference's own metrics, from the first comparison that measured them."""
    measured = [accuracy.metrics for accuracy in accuracies if accuracy]
    return {
        prefix + name.removeprefix(_OF_REFERENCE): next(
            (own[name] for own in measured if own.get(name) is not None), None
        )
        for name in no_metrics()
        if name.startswith(_OF_REFERENCE)
    }


class Comparison:
    """Compares outputs batch by batch, keeping only sums and counts.

    The task's own metrics need trained weights and real images, and `with_metrics` asks for them.
    """

    def __init__(self, task: Task, with_metrics: bool = False) -> None:
        self._scores = task.scores
        self._meter = task.meter() if with_metrics else Meter()
        self._outputs: dict[str, OutputError] = {}
        self._samples = 0

    def add(
        self,
        got: Mapping[str, Array],
        expected: Mapping[str, Array],
        labels: Array | None = None,
        samples: int = 1,
    ) -> None:
        for name, reference in expected.items():
            error = self._outputs.setdefault(name, OutputError(name in self._scores))
            error.add(got.get(name), reference)
        self._samples += samples
        if self._is_comparable:
            self._meter.add(got, expected, labels)

    @property
    def empty_outputs(self) -> list[str]:
        return [
            name for name, output in self._outputs.items() if not (output.count or output.fault)
        ]

    def budget_used(self, precision: str, budget: Budget) -> float:
        """The worst output's error, as a share of its limit."""
        return max(
            output.value(precision) / max(_limit(output, precision, budget), 1e-12)
            for output in self._outputs.values()
        )

    def result(self, precision: str, budget: Budget) -> Accuracy:
        errors = {name: output.value(precision) for name, output in self._outputs.items()}
        failures = [
            f"{name} {failure}"
            for name, output in self._outputs.items()
            if (failure := _failure(output, errors[name], precision, budget))
        ]
        metrics, missed = self._meter.result(budget) if self._is_comparable else ({}, [])
        worst = max(errors.values())
        return Accuracy(worst, self._samples, errors, no_metrics() | metrics, failures + missed)

    @property
    def _is_comparable(self) -> bool:
        return not any(output.fault for output in self._outputs.values())


def compare_outputs(
    got: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: str,
    budget: Budget,
    task: Task,
) -> Accuracy:
    """The errors of one batch of outputs."""
    comparison = Comparison(task)
    comparison.add(got, expected)
    return comparison.result(precision, budget)


def _limit(output: OutputError, precision: str, budget: Budget) -> float:
    """Each value of an integer output is a prediction, so the agreement limit applies to it."""
    if output.is_discrete and precision != "fp32":
        return 1 - budget.min_agreement
    return budget.max_error(precision)


def _failure(output: OutputError, error: float, precision: str, budget: Budget) -> str | None:
    limit = _limit(output, precision, budget)
    if output.fault or error <= limit:
        return output.fault
    if not output.is_discrete:
        return f"has error {error:.3g}, over {limit:g}"
    if output.differing == 1 and precision != "fp32":
        return None
    return f"differs in {100 * error:.3g}% of its values, over {100 * limit:.3g}%"


def empty_outputs_error(fact: str) -> InputError:
    """The error to raise for empty outputs: comparing them cannot fail, so it verifies nothing."""
    return InputError(
        f"{fact}, so nothing can be verified: give --val with images on which the model finds "
        "something"
    )
