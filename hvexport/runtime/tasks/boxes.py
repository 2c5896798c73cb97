"""Overlap, matching and non-maximum suppression of (x1, y1, x2, y2) boxes, in NumPy."""

from dataclasses import dataclass

import numpy as np

from hvexport.runtime.tensor_spec import Array

SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Detections:
    """One image's objects. Each array has a row for each."""

    boxes: Array
    scores: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array | slice) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows])

    def best(self, count: int | None = None) -> "Detections":
        return self[np.argsort(-self.scores, kind="stable")[:count]]


def overlaps(first: Array, second: Array) -> Array:
    """The IoU of every pair."""
    return paired_overlaps(first[:, None], second[None])


def paired_overlaps(a: Array, b: Array) -> Array:
    """The IoU of the boxes at each index. Two equal boxes have 1, even if they have no area."""
    common = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(0)
    own, other = ((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (a, b))
    union = own + other - common.prod(-1)
    is_equal = np.isclose(a, b, rtol=1e-3, atol=1e-3).all(-1)
    return np.where(union > 0, common.prod(-1) / np.maximum(union, 1e-30), is_equal)


def suppress(found: Detections, iou: float, most: int) -> Detections:
    """Greedy non-maximum suppression within each class. `found` must be sorted by score."""
    remaining, kept = np.arange(len(found)), list[int]()
    while len(remaining) and len(kept) < most:
        best, remaining = remaining[0], remaining[1:]
        kept.append(best)
        same = np.flatnonzero(found.labels[remaining] == found.labels[best])
        covered = overlaps(found.boxes[best][None], found.boxes[remaining[same]])[0] > iou
        remaining = np.delete(remaining, same[covered])
    return found[np.array(kept, int)]


def match(got: Detections, expected: Detections) -> tuple[Array, Array, Array]:
    """Pairs the boxes that show the same object: their rows in each list, and each pair's IoU.

    The two have the same class, and neither scores under half of the other. The closest pairs are
    taken first, and no box is used twice.
    """
    iou = overlaps(got.boxes, expected.boxes)
    own, other = got.scores[:, None], expected.scores[None]
    gap = np.abs(own - other)
    alike = (got.labels[:, None] == expected.labels) & (2 * gap <= np.maximum(own, other))
    pairs = np.argwhere(alike & (iou >= SAME_OBJECT_IOU))
    partners, taken = dict[int, int](), set[int]()
    for row, column in pairs[np.argsort((gap - iou)[tuple(pairs.T)], kind="stable")].tolist():
        if row not in partners and column not in taken:
            partners[row] = column
            taken.add(column)
    rows, columns = np.array(list(partners), int), np.array(list(partners.values()), int)
    return rows, columns, iou[rows, columns]
