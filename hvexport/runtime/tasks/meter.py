"""Accumulating a task's metrics over a set of samples."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.limits import Limit, share_used
from hvexport.runtime.tensor_spec import Array, Feeds

Metrics = dict[str, Any]
"""A task's metrics by name. Those of the reference start with `reference_`."""
Truths = Sequence[Any] | Array
"""The ground truth of each sample, in its task's own form."""
MetricFunction = Callable[[Feeds, Feeds], float]


class Meter:
    """Accumulates a task's metrics, batch by batch. This one has none."""

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        pass

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        return {}, []


class UserMeter(Meter):
    """The mean of the user's function, beside its mean when the reference is compared with itself.

    Only the distance between the two is limited, so the function may be a score or an error.
    """

    def __init__(self, name: str, function: MetricFunction) -> None:
        self._name, self._function = name, function
        self._total = self._ideal = 0.0
        self._batches = 0

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        if not math.isfinite(ideal := self._call(expected, expected)):
            raise InputError(
                f"the metric {self._name} gives {ideal} for outputs that equal the reference: "
                "make it finite there"
            )
        self._total += self._call(got, expected)
        self._ideal += ideal
        self._batches += 1

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        value, ideal = self._total / self._batches, self._ideal / self._batches
        distance, most = abs(value - ideal), budget.max_metric_loss
        failure = f"{self._name} is {value:.4g}, further than {most:g} from {ideal:.4g}"
        limit = Limit(
            f"{self._name} {value:.4g} (within {most:g} of {ideal:.4g})",
            share_used(distance, most),
            None if distance <= most else failure,
        )
        return {"metric": value, "reference_metric": ideal}, [limit]

    def _call(self, got: Feeds, expected: Feeds) -> float:
        # Copies, since the function may change its arguments in place.
        copies = ({name: x.copy() for name, x in own.items()} for own in (got, expected))
        try:
            return float(self._function(*copies))
        except Exception as error:  # The user's code may raise anything.
            raise InputError(
                f"the metric {self._name} failed with {type(error).__name__}: {error}. It must "
                f"take two dictionaries of NumPy arrays, with the keys {', '.join(expected)}, and "
                "return a number"
            ) from error
