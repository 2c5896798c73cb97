"""Deciding which outputs hold class scores, and turning them into probabilities."""

import re
from collections.abc import Mapping

import numpy as np

from hvexport.runtime.tensor_spec import Array

_SCORES_NAME = re.compile(r"logit|score|prob|cls|class", re.IGNORECASE)
_MIN_ROWS, _FEW_COLUMNS = 6, 32


def score_candidates(columns: Mapping[str, int], classes: int | None) -> list[str]:
    """The outputs that may hold class scores, the likeliest first.

    `columns` gives the width of each float output that has one row per sample. An output whose
    width is the number of class names comes first, then one whose name suggests scores.
    """
    matrices = [name for name, width in columns.items() if width > 1]
    return sorted(matrices, key=lambda n: (columns[n] != classes, not _SCORES_NAME.search(n)))


def looks_like_scores(rows: Array) -> bool:
    """Whether the columns of an output share one scale, as logits do.

    Regression targets and box coordinates do not. They have a large common offset, a different
    offset in each column, or different scales.
    """
    rows = rows.astype(np.float64)
    rows = rows[:, np.isfinite(rows).all(0)]
    if not rows.size or (rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=0.01)):
        return True
    if np.abs(rows).min() > np.ptp(rows):
        return False
    deviations, offset = rows.std(0), np.sqrt(np.square(rows.mean(0)).mean())
    varying = deviations[deviations > 0]
    if len(rows) < _MIN_ROWS or not len(varying):
        return True
    if rows.shape[1] > _FEW_COLUMNS:
        return bool(varying.max() < 30 * np.median(varying))
    return bool(varying.max() < 30 * varying.min() and offset < max(5, 15 * varying.mean()))


def is_probability(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
