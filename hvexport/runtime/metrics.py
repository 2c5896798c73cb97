"""Judging a model's outputs against the reference's. Rates are fractions, never percentages."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.output_error import OutputError
from hvexport.runtime.sessions import Array

PRECISIONS = ("fp32", "fp16", "bf16", "int8")
_Z95 = 1.96


@dataclass(frozen=True)
class Budget:
    """How far a model may stray from its reference on held-out inputs."""

    fp32_error: float = 1e-4
    half_error: float = 0.05
    int8_error: float = 0.2
    min_agreement: float = 0.97
    max_top1_loss: float = 0.01

    def __post_init__(self) -> None:
        for item in fields(self):
            value = getattr(self, item.name)
            if not 0 <= value <= 1:
                raise InputError(f"{item.name} is a fraction from 0 to 1, not {value}")

    def max_error(self, precision: str) -> float:
        half = self.half_error
        limits = {"fp32": self.fp32_error, "fp16": half, "bf16": half, "int8": self.int8_error}
        return limits[precision]

    @property
    def min_samples(self) -> int:
        """The fewest inputs among which one changed answer does not break the budget alone."""
        return math.ceil(round(1 / max(1 - self.min_agreement, 0.01), 6))


@dataclass(frozen=True)
class Accuracy:
    """`error` is the worst output's. The rest is None where it has no meaning."""

    error: float
    samples: int
    errors: dict[str, float] = field(default_factory=dict)
    agreement: float | None = None
    top1: float | None = None
    reference_top1: float | None = None
    top1_loss: float | None = None
    top1_loss_interval: tuple[float, float] | None = None
    failures: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.failures


class Comparison:
    """Compares outputs batch by batch, keeping only sums and counts.

    `scores` names the outputs that hold class scores. With `classes`, agreement and top-1 are
    taken from the first of them. Leave it off where the top class means nothing, as it does for
    untrained weights or synthetic inputs.
    """

    def __init__(self, scores: Sequence[str] = (), classes: bool = False) -> None:
        self._scores, self._classes = scores, classes
        self._outputs: dict[str, OutputError] = {}
        self._samples = 0
        self._agreed: list[bool] = []
        self._right: list[bool] = []
        self._reference_right: list[bool] = []

    def add(
        self,
        got: Mapping[str, Array],
        expected: Mapping[str, Array],
        labels: Sequence[int] | Array | None = None,
        samples: int = 1,
    ) -> None:
        for name, reference in expected.items():
            error = self._outputs.setdefault(name, OutputError(name in self._scores))
            error.add(got.get(name), reference)
        self._samples += samples
        if not self._classes or not self._scores or self._outputs[self._scores[0]].fault:
            return
        reference, scores = (np.atleast_2d(own[self._scores[0]]) for own in (expected, got))
        answers = scores.argmax(1)
        # By score, not by index, so that either of two tied classes agrees.
        self._agreed += (reference[np.arange(len(answers)), answers] == reference.max(1)).tolist()
        if labels is not None:
            self._right += (answers == np.asarray(labels)).tolist()
            self._reference_right += (reference.argmax(1) == np.asarray(labels)).tolist()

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

    def verdict(self, precision: str, budget: Budget) -> Accuracy:
        errors = {name: output.value(precision) for name, output in self._outputs.items()}
        failures = [
            f"{name} {failure}"
            for name, output in self._outputs.items()
            if (failure := _failure(output, errors[name], precision, budget))
        ]
        accuracy = Accuracy(max(errors.values()), self._samples, errors, failures=failures)
        if not self._agreed or any(output.fault for output in self._outputs.values()):
            return accuracy
        agreement = float(np.mean(self._agreed))
        if agreement < budget.min_agreement and self._agreed.count(False) > 1:
            failures.append(f"agreement is {agreement:.1%}, under {budget.min_agreement:.1%}")
        if not self._right:
            return replace(accuracy, agreement=agreement)
        right, reference_right = np.array(self._right), np.array(self._reference_right)
        lost, won = int((reference_right & ~right).sum()), int((right & ~reference_right).sum())
        loss = (lost - won) / len(right)
        if loss > budget.max_top1_loss and lost - won > 1:
            failures.append(
                f"top-1 falls {100 * loss:.2f} points, over {100 * budget.max_top1_loss:g}"
            )
        return replace(
            accuracy,
            agreement=agreement,
            top1=float(right.mean()),
            reference_top1=float(reference_right.mean()),
            top1_loss=loss,
            top1_loss_interval=paired_interval(lost, won, len(right)),
        )


def _limit(output: OutputError, precision: str, budget: Budget) -> float:
    """Each value of an integer output is an answer, so the limit on agreement applies to it."""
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


def judge(
    got: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: str,
    budget: Budget,
    scores: Sequence[str] = (),
) -> Accuracy:
    """The errors of one batch of outputs. See `Comparison` for several, and for agreement."""
    comparison = Comparison(scores)
    comparison.add(got, expected)
    return comparison.verdict(precision, budget)


def nothing_found(fact: str) -> InputError:
    """A comparison of empty outputs could not have failed, and so verifies nothing."""
    return InputError(
        f"{fact}, so nothing can be verified: give --val with images on which the model finds "
        "something"
    )


def too_few_note(accuracy: Accuracy, budget: Budget) -> str | None:
    """A warning for a validation set on which one image weighs more than a limit allows."""
    limits = {}
    if accuracy.agreement is not None:
        limits[f"agreement of {budget.min_agreement:.1%}"] = 1 - budget.min_agreement
    if accuracy.top1 is not None:
        limits[f"a top-1 loss of {budget.max_top1_loss:.1%}"] = budget.max_top1_loss
    for name, limit in limits.items():
        needed = math.ceil(round(1 / limit, 6)) if limit else math.inf
        if accuracy.samples < needed:
            hint = f": give {needed} or more" if limit else ""
            return (
                f"{accuracy.samples} images are too few to tell {name} from one changed answer, "
                f"which is allowed{hint}"
            )
    return None


def paired_interval(lost: int, won: int, total: int) -> tuple[float, float]:
    """A 95% interval for a difference of paired proportions (Bonett and Price, 2012)."""
    p_lost, p_won = (lost + 1) / (total + 2), (won + 1) / (total + 2)
    centre = p_lost - p_won
    margin = _Z95 * math.sqrt((p_lost + p_won - centre**2) / (total + 2))
    return max(centre - margin, -1.0), min(centre + margin, 1.0)
