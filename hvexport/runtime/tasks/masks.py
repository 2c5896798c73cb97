"""From a segmenter's output, at any stride, to a class for each of the image's own pixels."""

import numpy as np

from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import IGNORED
from hvexport.runtime.tensor_spec import Array

_VALUES_AT_ONCE = 1 << 22  # bounds the memory for a large image with many classes


def resize_label_map(labels: Array, geometry: Geometry) -> Array:
    """Each pixel takes the class of the cell that holds its centre."""
    rows, columns = (
        geometry.positions_in_map(axis, length).astype(int).clip(0, length - 1)
        for axis, length in enumerate(labels.shape)
    )
    return _without_cropped(labels[rows][:, columns].astype(np.int32), geometry)


def resize_logits(logits: Array, geometry: Geometry) -> Array:
    """The argmax of (C, H, W) logits after a bilinear resize, as with `align_corners=False`."""
    (above, below, down), (left, right, across) = (
        _neighbours(geometry, axis, length) for axis, length in enumerate(logits.shape[1:])
    )
    mask = np.empty(geometry.image, np.int32)
    step = max(1, _VALUES_AT_ONCE // (len(logits) * max(mask.shape[1], logits.shape[2])))
    for start in range(0, len(mask), step):
        block = slice(start, start + step)
        classes = _possible_winners(logits[:, above[block][0] : below[block][-1] + 1])
        upper, lower = (logits[classes[:, None], own[block]] for own in (above, below))
        rows = upper + (lower - upper) * down[block, None]
        first = rows[..., left]
        mask[block] = classes[(first + (rows[..., right] - first) * across).argmax(0)]
    return _without_cropped(mask, geometry)


def _possible_winners(logits: Array) -> Array:
    """The classes that can have the highest logit somewhere between four neighbouring cells."""
    high = low = logits
    for axis in (axis for axis in (1, 2) if logits.shape[axis] > 1):
        before, after = ((slice(None),) * axis + (own,) for own in (slice(-1), slice(1, None)))
        high, low = np.maximum(high[before], high[after]), np.minimum(low[before], low[after])
    return np.flatnonzero((high >= low.max(0)).any((1, 2)))


def _neighbours(geometry: Geometry, axis: int, length: int) -> tuple[Array, Array, Array]:
    """The two cells between which each pixel lies, and the second one's weight."""
    positions = (geometry.positions_in_map(axis, length) - 0.5).clip(0, length - 1)
    first = positions.astype(int)
    return first, np.minimum(first + 1, length - 1), (positions - first).astype(np.float32)


def _without_cropped(mask: Array, geometry: Geometry) -> Array:
    rows, columns = (np.abs(geometry.positions_in_map(axis, 2) - 1) > 1 for axis in (0, 1))
    mask[rows], mask[:, columns] = IGNORED, IGNORED
    return mask
