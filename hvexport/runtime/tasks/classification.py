"""Classification: agreement on the top class, and top-1 accuracy where there are labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import (
    ClassScore,
    Column,
    LabelledSamples,
    Meter,
    Metrics,
    ModelDescription,
    Task,
)
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.scores import looks_like_scores, score_candidates
from hvexport.runtime.tensor_spec import Array, Feeds

_SAMPLES_TO_RECOGNISE = 8
_CLOSEST_SHARE = 0.2
_Z95 = 1.96


@dataclass(frozen=True)
class Classification(Task):
    """The first output in `scores` gives the prediction, and has `classes` columns."""

    name: ClassVar[str] = "classification"
    metric_names: ClassVar[tuple[str, ...]] = (
        "agreement", "top1", "reference_top1", "top1_loss", "top1_loss_interval",
    )  # fmt: skip
    columns: ClassVar[Mapping[str, Column]] = {
        "agreement": Column("agreement", ".1%"),
        "top1": Column("top-1", ".1%"),
    }

    classes: int = 0

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Classification | None":
        widths = {}
        for name, value in model.outputs.items():
            squeezed = value.ndim == 1 and model.batch == 1 and len(model.outputs) == 1
            if value.dtype.kind == "f" and (squeezed or value.shape[:-1] == (model.batch,)):
                widths[name] = value.shape[-1]
        names = score_candidates(widths, len(model.labels))
        named = [name for name in names if name == "logits" or widths[name] == len(model.labels)]
        if not model.is_classifier and named != names:
            seeds = range(1, _SAMPLES_TO_RECOGNISE // model.batch)
            runs = [model.outputs, *map(model.run_another, seeds)]
            fixed = [name for name in names if len({own[name].shape for own in runs}) == 1]
            names = [
                name
                for name in fixed
                if name in named or looks_like_scores([np.atleast_2d(own[name]) for own in runs])
            ]
            if fixed and not names:
                hint = "give --labels if the model is a classifier"
                model.notes.append(f"{fixed[0]} does not look like class scores: {hint}")
        return cls(tuple(names), widths[names[0]]) if names else None

    @property
    def label_count(self) -> int:
        return self.classes

    def min_samples(self, budget: Budget) -> int:
        return _samples_for(max(1 - budget.min_agreement, 0.01))

    def read_labels(self, samples: LabelledSamples, names: Sequence[str] | None) -> Array | None:
        return samples.class_indices(self.classes, names)

    def meter(self) -> Meter:
        return _TopClassMeter(self.scores[0])

    def estimate_budget_used(
        self, got: Sequence[Feeds], expected: Sequence[Feeds], budget: Budget
    ) -> float:
        own, reference = (
            np.concatenate([np.atleast_2d(outputs[self.scores[0]]) for outputs in batches])
            for batches in (got, expected)
        )
        return expected_changes(own, reference) / max(1 - budget.min_agreement, 1e-12)

    def describe(self, metrics: Metrics, samples: int) -> str | None:
        if metrics.get("top1_loss") is None:
            return None
        low, high = (100 * bound for bound in metrics["top1_loss_interval"])
        return (
            f"top-1 loss {100 * metrics['top1_loss']:.1f} points "
            f"(95% interval {low:.1f} to {high:.1f}, {samples} images)"
        )

    def sample_size_warning(self, metrics: Metrics, samples: int, budget: Budget) -> str | None:
        for metric, words, limit in (
            ("agreement", f"agreement of {budget.min_agreement:.1%}", 1 - budget.min_agreement),
            ("top1", f"a top-1 loss of {budget.max_top1_loss:.1%}", budget.max_top1_loss),
        ):
            if metrics.get(metric) is not None and (not limit or samples < _samples_for(limit)):
                hint = f": give {_samples_for(limit)} or more" if limit else ""
                return (
                    f"{samples} images are too few to tell {words} from one changed prediction, "
                    f"which is allowed{hint}"
                )
        return None

    def decode(
        self, outputs: Feeds, row: int, labels: Sequence[str] | None, top: int
    ) -> list[ClassScore]:
        scores = np.atleast_2d(outputs[self.scores[0]])[row].astype(np.float64)
        if np.isnan(scores).any():
            raise ValueError("NaN")
        # A model that ends in its own softmax already gives probabilities.
        if scores.min() < 0 or abs(scores.sum() - 1) > 0.01:
            scores = np.exp(scores - scores.max())
        scores /= scores.sum()
        names = labels if labels and len(labels) == len(scores) else None
        return [
            ClassScore(index, names[index] if names else f"class {index}", float(scores[index]))
            for index in np.argsort(-scores, kind="stable")[:top].tolist()
        ]


class _TopClassMeter(Meter):
    def __init__(self, output: str) -> None:
        self._output = output
        self._agreed: list[bool] = []
        self._right: list[bool] = []
        self._reference_right: list[bool] = []

    def add(
        self, got: Mapping[str, Array], expected: Mapping[str, Array], labels: Array | None
    ) -> None:
        reference, scores = (np.atleast_2d(own[self._output]) for own in (expected, got))
        predictions = scores.argmax(1)
        # By score, not by index, so that either of two tied classes agrees.
        self._agreed += (
            reference[np.arange(len(predictions)), predictions] == reference.max(1)
        ).tolist()
        if labels is not None:
            self._right += (predictions == labels).tolist()
            self._reference_right += (reference.argmax(1) == labels).tolist()

    def result(self, budget: Budget) -> tuple[Metrics, list[str]]:
        """A single changed prediction never fails a limit."""
        agreement, failures = float(np.mean(self._agreed)), []
        if agreement < budget.min_agreement and self._agreed.count(False) > 1:
            failures.append(f"agreement is {agreement:.1%}, under {budget.min_agreement:.1%}")
        if not self._right:
            return {"agreement": agreement}, failures
        right, reference_right = np.array(self._right), np.array(self._reference_right)
        lost, won = int((reference_right & ~right).sum()), int((right & ~reference_right).sum())
        loss = (lost - won) / len(right)
        if loss > budget.max_top1_loss and lost - won > 1:
            limit = 100 * budget.max_top1_loss
            failures.append(f"top-1 falls {100 * loss:.2f} points, over {limit:g}")
        metrics = {
            "agreement": agreement,
            "top1": float(right.mean()),
            "reference_top1": float(reference_right.mean()),
            "top1_loss": loss,
            "top1_loss_interval": list(paired_interval(lost, won, len(right))),
        }
        return metrics, failures


def _samples_for(limit: float) -> int:
    """The fewest samples among which one changed prediction is within `limit`."""
    return math.ceil(round(1 / limit, 6))


def paired_interval(lost: int, won: int, total: int) -> tuple[float, float]:
    """A 95% interval for a difference of paired proportions (Bonett and Price, 2012)."""
    p_lost, p_won = (lost + 1) / (total + 2), (won + 1) / (total + 2)
    centre = p_lost - p_won
    margin = _Z95 * math.sqrt((p_lost + p_won - centre**2) / (total + 2))
    return max(centre - margin, -1.0), min(centre + margin, 1.0)


def expected_changes(got: Array, expected: Array) -> float:
    """The fraction of top-1 predictions that noise of this size is likely to change.

    Counting changed predictions on a hundred images is too coarse to guide the search. Instead, the
    noise in each image's margin (top score minus runner-up) is compared with every image's margin.
    `got` may cover only the first few images.
    """
    second, first = np.argsort(expected, axis=1)[:, -2:].T

    def margins(scores: Array) -> Array:
        rows = np.arange(len(scores))
        return np.asarray(scores[rows, first[rows]] - scores[rows, second[rows]])

    noise = np.sort(np.abs(margins(got) - margins(expected)[: len(got)]))
    ordered = np.sort(margins(expected))
    # Small margins are about uniformly distributed, so raise the smallest to that spacing.
    # Otherwise a few chance near ties, which any noise can flip, would return the whole model to
    # float.
    closest = int(_CLOSEST_SHARE * len(ordered))
    evenly = ordered[closest] * (np.arange(closest) + 0.5) / (closest + 0.5)
    ordered[:closest] = np.maximum(ordered[:closest], evenly)
    flips = len(noise) - np.searchsorted(noise, ordered, side="right")
    return float(flips.mean() / len(noise) / 2)
