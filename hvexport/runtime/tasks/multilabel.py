"""Multi-label classification: each label's yes-or-no decisions, and mAP where there are labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from hvexport.runtime.tasks.base import AGREEMENT, Column, ModelDescription, Request
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.classification import ClassScores
from hvexport.runtime.tasks.ground_truth import LabelledSamples
from hvexport.runtime.tasks.limits import Limit, at_least, loss_within
from hvexport.runtime.tasks.meter import Meter, Metrics, Truths
from hvexport.runtime.tasks.results import Scores
from hvexport.runtime.tasks.scores import is_probability, score_candidates, sigmoid
from hvexport.runtime.tensor_spec import Array, Feeds

_CLEAR_CHANGE = 0.1  # a decision that flips with a smaller change of probability was a near tie


@dataclass(frozen=True)
class Multilabel(ClassScores):
    """Only the user or the model's source can name this task: its logits look like any others."""

    name: ClassVar[str] = "multilabel"
    needs: ClassVar[str] = "a float output with a score for each label"
    settings: ClassVar[tuple[str, ...]] = ("has_sigmoid", "threshold")
    metric_names: ClassVar[tuple[str, ...]] = ("agreement", "worst_class", "map", "reference_map")
    columns: ClassVar[Mapping[str, Column]] = {**AGREEMENT, "map": Column("mAP", ".1%")}
    default_agreement: ClassVar[float] = 0.95

    has_sigmoid: bool = False
    """Whether the model gives probabilities, and not logits."""
    threshold: float = 0.5

    @classmethod
    def recognise(cls, model: ModelDescription) -> "Multilabel | None":
        widths = model.widths
        if not model.is_stated or not widths:
            return None
        name = (score_candidates(widths, len(model.labels)) or list(widths))[0]
        has_sigmoid = name != "logits" and is_probability(model.rows(name))
        return cls(scores=(name,), classes=widths[name], has_sigmoid=has_sigmoid)

    def read_labels(self, samples: LabelledSamples, names: Sequence[str] | None) -> Array | None:
        return samples.label_sets(self.classes, names)

    def meter(self) -> Meter:
        return _DecisionMeter(self)

    def differences(self, got: Feeds, expected: Feeds, images: int) -> list[float]:
        change = np.abs(self.probabilities(got) - self.probabilities(expected))
        return list(map(float, change.max(1)))

    def decode(self, outputs: Feeds, request: Request) -> Scores:
        scores = self.probabilities(outputs)[request.row]
        order = np.argsort(-scores, kind="stable")
        return Scores(order, request.labels(order), scores[order])

    def probabilities(self, outputs: Feeds) -> Array:
        scores = np.atleast_2d(outputs[self.scores[0]]).astype(np.float64)
        return scores if self.has_sigmoid else sigmoid(scores)


class _DecisionMeter(Meter):
    def __init__(self, task: Multilabel) -> None:
        self._task = task
        self._got: list[Array] = []
        self._expected: list[Array] = []
        self._truths: list[Array] = []

    def add(self, got: Feeds, expected: Feeds, truths: Truths | None) -> None:
        self._got.extend(self._task.probabilities(got))
        self._expected.extend(self._task.probabilities(expected))
        self._truths.extend(() if truths is None else truths)

    def result(self, budget: Budget) -> tuple[Metrics, list[Limit]]:
        """A single changed decision never fails a label."""
        got, expected = np.array(self._got), np.array(self._expected)
        says, should_say = got >= self._task.threshold, expected >= self._task.threshold
        changed, least = says != should_say, self._task.min_agreement(budget)
        worst = int(changed.sum(0).argmax())
        metrics: Metrics = {"agreement": float(1 - changed[:, worst].mean()), "worst_class": worst}
        what, one_change = f"agreement on label {worst}", bool(changed[:, worst].sum() == 1)
        limits = [at_least(what, metrics["agreement"], least, excused=one_change)]
        # A rare label can vanish while nearly all of its decisions, which are "no", stay the same.
        clear = (changed & (np.abs(got - expected) > _CLEAR_CHANGE)).sum(0)
        lost = np.where(clear > 1, clear / np.maximum((says | should_say).sum(0), 1), 0)
        if lost.any():
            what = f"agreement on the images that have label {lost.argmax()}"
            limits.append(at_least(what, float(1 - lost.max()), least / 2))
        if np.any(truths := np.array(self._truths, bool)):
            own, reference = (mean_average_precision(x, truths) for x in (got, expected))
            metrics |= {"map": own, "reference_map": reference}
            limits.append(loss_within("mAP", reference - own, budget.max_metric_loss))
        return metrics, limits


def mean_average_precision(scores: Array, truths: Array) -> float:
    """The mean, over the labels that occur, of the precision at each positive image's score."""
    precisions = []
    for column, is_positive in zip(scores.T, truths.T, strict=True):
        if len(positives := np.sort(column[is_positive])):
            right = len(positives) - np.searchsorted(positives, positives)
            chosen = len(column) - np.searchsorted(np.sort(column), positives)
            precisions.append((right / chosen).mean())
    return float(np.mean(precisions))
