"""The error of one output against its reference, accumulated over any number of samples.

The measure depends on what the output holds:

1. Class scores: the 2-norm of the difference over that of the reference.
2. Integers and flags, such as a label map: the share of values that differ.
3. Any other floats: the error of each channel over that channel's standard deviation. A constant
   offset then hides no error, and large pixel coordinates cannot mask errors in the scores.
"""

import math
from dataclasses import dataclass

import numpy as np

from hvexport.runtime.tensor_spec import Array

_MIN_VALUES = 3  # with fewer values per channel, the standard deviation is meaningless
_SCALE_GAP = 8.0  # channels whose deviations differ by more than this factor are grouped apart
_FEW_CHANNELS = 16
# FP32 rounding error scales with a value's magnitude, not with its standard deviation. So a
# channel's deviation has floors, as fractions of the channel's RMS and of the whole output's, which
# leave room for about 30 roundings.
_FP32_FLOORS, _REDUCED_FLOORS = (0.04, 0.01), (1e-4, 1e-6)


def relative_error(got: Array, expected: Array) -> float:
    """|got - expected| / |expected| in the 2-norm; infinite for a NaN or a shape mismatch."""
    error = OutputError(is_scores=True)
    error.add(got, expected)
    return error.value()


@dataclass
class _Channels:
    """Running sums for each index along one axis."""

    count: int
    total: Array
    squares: Array
    squared_errors: Array
    low: Array
    high: Array

    def merge(self, other: "_Channels") -> None:
        self.count += other.count
        self.total = self.total + other.total
        self.squares = self.squares + other.squares
        self.squared_errors = self.squared_errors + other.squared_errors
        self.low, self.high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)

    def error(self, floors: tuple[float, float]) -> float:
        size = np.sqrt(self.squares / self.count)
        deviation = np.sqrt(np.maximum(size**2 - (self.total / self.count) ** 2, 0))
        live = ~_is_dead(deviation, self.high - self.low)
        if self.count < _MIN_VALUES or not live.any():
            return 0.0
        errors = np.sqrt(self.squared_errors / self.count)
        scale = _floored(deviation, size, floors)
        # A dead channel has no scale of its own, but noise in it still counts against the others.
        worst = _rms(errors) / _rms(scale)
        order = np.flatnonzero(live)[np.argsort(scale[live])]
        gaps = np.flatnonzero(scale[order][1:] > _SCALE_GAP * scale[order][:-1]) + 1
        return max(worst, *(_group_error(errors[g], scale[g]) for g in np.split(order, gaps)))


class OutputError:
    def __init__(self, is_scores: bool = False) -> None:
        self.fault: str | None = None
        """Why the outputs cannot be compared at all."""
        self.is_discrete = False
        self.count = self.differing = 0
        self._is_scores = is_scores
        self._squared_error = self._squared_size = 0.0
        self._axes: dict[int, _Channels | None] = {}

    def add(self, got: Array | None, expected: Array) -> None:
        self.count += expected.size
        if got is None:
            self.fault = "is missing"
        elif got.shape != expected.shape:
            self.fault = f"has shape {got.shape}, not {expected.shape}"
        elif expected.dtype.kind != "f" and not self._is_scores:
            self.is_discrete = True
            self.differing += int(np.count_nonzero(got != expected))
        elif expected.size:
            self._add_floats(got, expected.astype(np.float64))

    def value(self, precision: str = "int8") -> float:
        if self.fault:
            return math.inf
        if self.is_discrete:
            return self.differing / max(self.count, 1)
        floors = _FP32_FLOORS if precision == "fp32" else _REDUCED_FLOORS
        by_channel = [axis.error(floors) for axis in self._axes.values() if axis]
        # The error is absolute where the reference is all zero.
        return max([math.sqrt(self._squared_error / (self._squared_size or 1.0)), *by_channel])

    def _add_floats(self, got: Array, expected: Array) -> None:
        if not np.isfinite(expected).all():
            # A masked score must be the same infinity. A NaN in the reference allows anything.
            ignored = np.isnan(expected) | (np.isinf(expected) & (got == expected))
            got, expected = np.where(ignored, 0, got), np.where(ignored, 0, expected)
        # Not np.dot: BLAS threads would go on spinning under the next timed run.
        squared_errors, squares = np.square(got - expected), np.square(expected)
        if not math.isfinite(squared_error := float(squared_errors.sum())):
            self.fault = "holds NaN or infinity"
            return
        self._squared_error += squared_error
        self._squared_size += float(squares.sum())
        for axis in () if self._is_scores else channel_axes(expected):
            over = other_axes(expected, axis)
            sums = (array.sum(over) for array in (expected, squares, squared_errors))
            values = list(map(np.atleast_1d, (*sums, expected.min(over), expected.max(over))))
            self._merge(axis, _Channels(expected.size // len(values[0]), *values))

    def _merge(self, axis: int, new: _Channels) -> None:
        known = self._axes.setdefault(axis, new)
        if known is None or known is new:
            return
        if len(known.total) == len(new.total):
            known.merge(new)
        else:  # an axis whose length varies holds positions or detections, not channels
            self._axes[axis] = None


def channel_axes(array: Array) -> tuple[int, ...]:
    """The axes that may hold channels: the second, as in NCHW, and the last."""
    return (1, -1) if array.ndim > 2 else (-1,)


def other_axes(array: Array, axis: int) -> tuple[int, ...]:
    """The axes to reduce for one value per channel. A vector or a scalar is a single channel."""
    return tuple(n for n in range(array.ndim) if array.ndim == 1 or n != axis % array.ndim)


def fp32_scales(values: Array, axis: int) -> Array:
    """What the FP32 error of each channel is divided by."""
    over = other_axes(values, axis)
    size = np.atleast_1d(np.sqrt(np.square(values).mean(over)))
    return _floored(np.atleast_1d(values.std(over)), size, _FP32_FLOORS)


def _floored(deviation: Array, size: Array, floors: tuple[float, float]) -> Array:
    scale: Array = np.maximum(deviation, np.maximum(floors[0] * size, floors[1] * _rms(size)))
    return scale


def _is_dead(deviation: Array, span: Array) -> Array:
    """A channel is dead if it is constant, apart from any rare and small excursions."""
    unit = min(float(deviation.max()), 1.0)
    dead: Array = (span <= 1e-5 * unit) | ((span > 10 * deviation) & (span < unit / 4))
    return dead


def _group_error(errors: Array, scale: Array) -> float:
    """The worst channel's error if there are few channels, and an RMS if there are many.

    A few channels are separate quantities that must each be accurate. Many are a feature map.
    """
    if len(scale) <= _FEW_CHANNELS:
        return float((errors / scale).max())
    by_channel = _rms(errors / np.maximum(scale, np.quantile(scale, 0.25)))
    return max(by_channel, _rms(errors) / _rms(scale))


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).mean())
