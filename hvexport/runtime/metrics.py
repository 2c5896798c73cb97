"""Judging a model's outputs against the reference's. Rates are fractions, never percentages."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from hvexport.runtime.errors import InputError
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


def relative_error(got: Array, expected: Array) -> float:
    """|got - expected| / |expected| in the 2-norm; infinite for a NaN or another shape."""
    return _ratio(*_squares(got, expected))


def score_output(outputs: Mapping[str, Array]) -> str | None:
    """The output that holds class scores: the first float matrix of two or more columns."""
    for name, value in outputs.items():
        if value.ndim == 2 and value.shape[1] > 1 and value.dtype.kind == "f":
            return name
    return None


class Comparison:
    """Compares outputs batch by batch, keeping only sums and counts.

    Pass `classes=False` where the top class means nothing: for untrained weights, embeddings,
    or a handful of inputs. No agreement or top-1 is then given.
    """

    def __init__(self, classes: bool = True) -> None:
        self._classes = classes
        self._squares: dict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._faults: dict[str, str] = {}
        self._samples = 0
        self._agreed: list[bool] = []
        self._right: list[bool] = []
        self._reference_right: list[bool] = []

    def add(
        self,
        got: Mapping[str, Array],
        expected: Mapping[str, Array],
        labels: Sequence[int] | Array | None = None,
    ) -> None:
        for name, reference in expected.items():
            squares = _squares(got[name], reference) if name in got else (math.inf, 1.0)
            self._squares[name] += squares
            if not math.isfinite(squares[0]):
                self._faults[name] = _fault(got.get(name), reference)
        self._samples += len(np.atleast_1d(next(iter(expected.values()))))
        scores = score_output(expected) if self._classes else None
        if scores is None or scores in self._faults:
            return
        reference, answers = expected[scores], got[scores].argmax(1)
        # By score, not by index, so that either of two tied classes agrees.
        self._agreed += (reference[np.arange(len(answers)), answers] == reference.max(1)).tolist()
        if labels is not None:
            self._right += (answers == np.asarray(labels)).tolist()
            self._reference_right += (reference.argmax(1) == np.asarray(labels)).tolist()

    def verdict(self, precision: str, budget: Budget) -> Accuracy:
        errors = {name: _ratio(*squares) for name, squares in self._squares.items()}
        limit = budget.max_error(precision)
        failures = [
            f"{name} {self._faults.get(name, f'has error {error:.3g}, over {limit:g}')}"
            for name, error in errors.items()
            if error > limit
        ]
        agreement = top1 = reference_top1 = loss = interval = None
        if self._agreed and not self._faults:
            agreement = float(np.mean(self._agreed))
            if agreement < budget.min_agreement:
                failures.append(f"agreement is {agreement:.1%}, under {budget.min_agreement:.1%}")
        if self._right and not self._faults:
            right, reference_right = np.array(self._right), np.array(self._reference_right)
            top1, reference_top1 = float(right.mean()), float(reference_right.mean())
            lost, won = int((reference_right & ~right).sum()), int((right & ~reference_right).sum())
            loss, interval = (lost - won) / len(right), paired_interval(lost, won, len(right))
            if loss > budget.max_top1_loss:
                failures.append(
                    f"top-1 falls {100 * loss:.2f} points, over {100 * budget.max_top1_loss:g}"
                )
        return Accuracy(
            max(errors.values()),
            self._samples,
            errors,
            agreement,
            top1,
            reference_top1,
            loss,
            interval,
            failures,
        )


def judge(
    got: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: str,
    budget: Budget,
    *,
    labels: Sequence[int] | Array | None = None,
    classes: bool = True,
) -> Accuracy:
    """The verdict on one batch of outputs. See `Comparison` for several."""
    comparison = Comparison(classes)
    comparison.add(got, expected, labels)
    return comparison.verdict(precision, budget)


def paired_interval(lost: int, won: int, total: int) -> tuple[float, float]:
    """A 95% interval for a difference of paired proportions (Bonett and Price, 2012)."""
    p_lost, p_won = (lost + 1) / (total + 2), (won + 1) / (total + 2)
    centre = p_lost - p_won
    margin = _Z95 * math.sqrt((p_lost + p_won - centre**2) / (total + 2))
    return max(centre - margin, -1.0), min(centre + margin, 1.0)


def _squares(got: Array, expected: Array) -> tuple[float, float]:
    """The squared norms of the difference and of the reference."""
    if got.shape != expected.shape:
        return math.inf, 1.0
    got, expected = got.astype(np.float64), expected.astype(np.float64)
    masked = np.isinf(expected)
    if masked.any():  # a masked score is right when it is the same infinity
        keep = ~(masked & (got == expected))
        got, expected = got[keep], expected[keep]
    # Not np.dot: BLAS threads would go on spinning under the next timed run.
    difference = float(np.square(got - expected).sum())
    if not math.isfinite(difference):
        return math.inf, 1.0
    return difference, float(np.square(expected).sum())


def _ratio(difference: float, reference: float) -> float:
    return math.sqrt(difference / (reference or 1.0))  # absolute where the reference is all zero


def _fault(got: Array | None, expected: Array) -> str:
    if got is None:
        return "is missing"
    if got.shape != expected.shape:
        return f"has shape {got.shape}, not {expected.shape}"
    return "holds NaN or infinity"
