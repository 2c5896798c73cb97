"""Comparing a model's outputs with the reference's. Rates are fractions, never percentages."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from hvexport.runtime.errors import InputError
from hvexport.runtime.records import FLATTENED
from hvexport.runtime.tasks.base import Aligned, Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.limits import Limit
from hvexport.runtime.tasks.meter import Metrics, Truths
from hvexport.runtime.tasks.output_error import OutputError
from hvexport.runtime.tasks.registry import HasMetrics, no_metrics
from hvexport.runtime.tensor_spec import Array

_OF_REFERENCE = "reference_"
_UNMATCHED = "the share of unmatched results"


@dataclass(frozen=True)
class Accuracy(HasMetrics):
    error: float
    """The worst of `errors`, which has one for each output."""
    samples: int
    errors: dict[str, float] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=no_metrics, metadata=FLATTENED)
    failures: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """Each of the task's metrics with its limit, and then the worst output's error with its own."""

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
    """Compares outputs batch by batch.

    The task's own metrics need trained weights and real images, and `with_metrics` asks for them.
    Unless the comparison is `exact`, results such as boxes may differ in their order and number.
    """

    def __init__(self, task: Task, with_metrics: bool = False, exact: bool = True) -> None:
        self.differences: list[float] = []
        """How much each sample's result changed, if there are metrics and it is not `exact`."""
        self._task, self._exact = task, exact
        self._meters = task.meters() if with_metrics else []
        self._outputs: dict[str, OutputError] = {}
        self._samples = 0
        self._unmatched = self._total = 0.0

    def add(
        self,
        got: Mapping[str, Array],
        expected: Mapping[str, Array],
        labels: Truths | None = None,
        samples: int = 1,
    ) -> None:
        own, wanted = dict(got), dict(expected)
        aligned = Aligned(own, wanted) if self._exact else self._task.align(own, wanted)
        for name, reference in aligned.expected.items():
            error = self._outputs.setdefault(name, OutputError(name in self._task.scores))
            error.add(aligned.got.get(name), reference)
        self._samples += samples
        self._unmatched += aligned.unmatched
        self._total += aligned.total
        for meter in self._meters if self._is_comparable else ():
            meter.add(own, wanted, labels)
        if self._meters and self._is_comparable and not self._exact:
            self.differences += self._task.differences(own, wanted, samples)[:samples]

    @property
    def empty_outputs(self) -> list[str]:
        outputs = {} if self._total else self._outputs
        return [name for name, output in outputs.items() if not (output.count or output.fault)]

    def budget_used(self, precision: str, budget: Budget) -> float:
        """The worst output's error, as a share of its limit."""
        return max(e / max(limit, 1e-12) for e, limit in self._errors(precision, budget).values())

    def result(self, precision: str, budget: Budget) -> Accuracy:
        errors, metrics, limits = self._errors(precision, budget), no_metrics(), list[Limit]()
        failures = [
            f"{name} {failure}"
            for name, (error, limit) in errors.items()
            if (failure := _failure(self._outputs.get(name), error, limit, precision))
        ]
        for meter in self._meters if self._is_comparable else ():
            own, its_limits = meter.result(budget)
            metrics, limits = metrics | own, limits + its_limits
        failures += [limit.failure for limit in limits if limit.failure]
        worst = max(errors, key=lambda name: errors[name][0])
        summaries = [limit.summary for limit in limits]
        summaries.append("error {:.2g} (at most {:.3g})".format(*errors[worst]) + f" in {worst}")
        values = {name: error for name, (error, _) in errors.items()}
        return Accuracy(values[worst], self._samples, values, metrics, failures, summaries)

    def _errors(self, precision: str, budget: Budget) -> dict[str, tuple[float, float]]:
        """Each output's error and its limit.

        Each value of an integer output is a prediction, so the agreement limit applies to it.
        """
        limit = budget.max_error(precision)
        discrete = limit if precision == "fp32" else 1 - self._task.min_agreement(budget)
        errors = {
            name: (output.value(precision), discrete if output.is_discrete else limit)
            for name, output in self._outputs.items()
        }
        return errors | (
            {_UNMATCHED: (self._unmatched / self._total, limit)} if self._total else {}
        )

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
    comparison = Comparison(task, exact=precision == "fp32")
    comparison.add(got, expected)
    return comparison.result(precision, budget)


def _failure(output: OutputError | None, error: float, limit: float, precision: str) -> str | None:
    if output is None:
        return None if error <= limit else f"is {error:.1%}, over {limit:.1%}"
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
