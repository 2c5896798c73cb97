"""Classification: agreement on the top class, and top-1 accuracy where there are labels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import (
    AGREEMENT,
    Column,
    ModelDescription,
    Request,
    Task,
    budget_used,
)
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.ground_truth import LabelledSamples
from hvexport.runtime.tasks.limits import Limit, at_least, loss_within, samples_for
from hvexport.runtime.tasks.meter import Meter, Metrics, Truths
from hvexport.runtime.tasks.results import Scores
from hvexport.runtime.tasks.scores import looks_like_scores, score_candidates, softmax
from hvexport.runtime.tensor_spec import Array, Feeds

_DOUBT = "assumed from its outputs: give --task if they are an embedding or multi-label scores"
_CLOSEST_SHARE = 0.2
_Z95 = 1.96


@dataclass(frozen=True)
class ClassScores(Task):
    """The first output in `scores` gives the prediction, and has `classes` columns."""

    classes: int = 0

    @property
    def label_count(self) -> int:
        return self.classes

    def min_samples(self, budget: Budget) -> int:
        return samples_for(max(1 - self.min_agreement(budget), 0.01))


@dataclass(frozen=True)
class Classification(ClassScores):
    name: ClassVar[str] = "classification"
    needs: ClassVar[str] = "a float output with a score for each of two or more classes"
    metric_names: ClassVar[tuple[str, ...]] = (
        "agreement", "top1", "reference_top1", "top1_loss", "top1_loss_interval",
    )  # fmt: skip
    columns: ClassVar[Mapping[str, Column]] = {**AGREEMENT, "top1": Column("top-1", ".1%")}

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Classification | None":
        widths, doubt = model.widths, None
        names = score_candidates(widths, len(model.labels))
        if not names or model.is_stated or model.is_classifier:
            return cls(scores=tuple(names), classes=widths[names[0]]) if names else None
        named = [name for name in names if name == "logits" or widths[name] == len(model.labels)]
        if named != names:
            fixed = [name for name in names if model.rows(name).size]
            names = [name for name in fixed if name in named or looks_like_scores(model.rows(name))]
            if fixed and not names:
                hint = "give --task classification if the model is a classifier"
                model.notes.append(f"{fixed[0]} does not look like class scores: {hint}")
        if names and not _sums_to_one(np.atleast_2d(model.outputs[names[0]])[0]):
            doubt = _DOUBT
        return cls(scores=tuple(names), doubt=doubt, classes=widths[names[0]]) if names else None

    def read_labels(self, samples: LabelledSamples, names: Sequence[str] | None) -> Array | None:
        return samples.class_indices(self.classes, names)

    def meter(self) -> Meter:
        return _TopClassMeter(self)

    def differences(self, got: Feeds, expected: Feeds, images: int) -> list[float]:
        own, reference = (np.atleast_2d(outputs[self.scores[0]]) for outputs in (got, expected))
        pairs = zip(map(_probabilities, own), map(_probabilities, reference), strict=True)
        return [float((a.argmax() != b.argmax()) + np.abs(a - b).max()) for a, b in pairs]

    def estimate_budget_used(
        self, got: Sequence[Feeds], expected: Sequence[Feeds], budget: Budget
    ) -> float:
        own, reference = (
            np.concatenate([np.atleast_2d(outputs[self.scores[0]]) for outputs in batches])
            for batches in (got, expected)
        )
        used = expected_changes(own, reference) / max(1 - self.min_agreement(budget), 1e-12)
        return max([used, *(budget_used(m, got, expected, budget) for m in self.meters()[1:])])

    def describe(self, metrics: Metrics, samples: int) -> str | None:
        if metrics.get("top1_loss") is None:
            return None
        low, high = (100 * bound for bound in metrics["top1_loss_interval"])
        return f"the 95% interval of the top-1 loss is {low:.1f} to {high:.1f} points"

    def sample_size_warning(self, metrics: Metrics, samples: int, budget: Budget) -> str | None:
        least = self.min_agreement(budget)
        for metric, words, limit in (
            ("agreement", f"agreement of {least:.1%}", 1 - least),
            ("top1", f"a top-1 loss of {budget.max_top1_loss:.1%}", budget.max_top1_loss),
        ):
            if metrics.get(metric) is not None and (not limit or samples < samples_for(limit)):
                hint = f": give {samples_for(limit)} or more" if limit else ""
                return (
                    f"{samples} images are too few to tell {words} from one changed prediction, "
                    f"which is allowed{hint}"
                )
        return None

    def decode(self, outputs: Feeds, request: Request) -> Scores:
        scores = _probabilities(np.atleast_2d(outputs[self.scores[0]])[request.row])
        order = np.argsort(-scores, kind="stable")
        return Scores(order, request.labels(order), scores[order])


def _probabilities(scores: Array) -> Array:
    """A model that ends in its own softmax already gives probabilities."""
    wide = scores.astype(np.float64)
    return wide / wide.sum() if _sums_to_one(wide) else softmax(wide)


def _sums_to_one(scores: Array) -> bool:
    return bool(scores.min() >= 0 and abs(scores.sum() - 1) <= 0.01)


class _TopClassMeter(Meter):
    def __init__(self, task: Classification) -> None:
        self._task, self._output = task, task.scores[0]
        self._agreed: list[bool] = []
        self._right: list[bool] = []
        self._reference_right: list[bool] = []

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        reference, scores = (np.atleast_2d(own[self._output]) for own in (expected, got))
        predictions = scores.argmax(1)
        # By score, not by index, so that either of two tied classes agrees.
        self._agreed += (
            reference[np.arange(len(predictions)), predictions] == reference.max(1)
        ).tolist()
        if truths is not None:
            self._right += (predictions == truths).tolist()
            self._reference_right += (reference.argmax(1) == truths).tolist()

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        """A single changed prediction never fails a limit."""
        agreement, least = float(np.mean(self._agreed)), self._task.min_agreement(budget)
        limits = [at_least("agreement", agreement, least, excused=self._agreed.count(False) == 1)]
        if not self._right:
            return {"agreement": agreement}, limits
        right, reference_right = np.array(self._right), np.array(self._reference_right)
        lost, won = int((reference_right & ~right).sum()), int((right & ~reference_right).sum())
        loss = (lost - won) / len(right)
        limits.append(loss_within("top-1", loss, budget.max_top1_loss, excused=lost - won == 1))
        metrics = {
            "agreement": agreement,
            "top1": float(right.mean()),
            "reference_top1": float(reference_right.mean()),
            "top1_loss": loss,
            "top1_loss_interval": list(paired_interval(lost, won, len(right))),
        }
        return metrics, limits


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
