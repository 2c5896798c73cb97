"""The geometry of the report's charts. The page's template draws them as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hvexport.report.content import Timed

_ERROR_FLOOR = 1e-7  # a log axis needs a positive floor, and this is below FP32 rounding
_LABEL_WIDTH, _LABEL_HEIGHT = 22, 12


@dataclass(frozen=True)
class Axis:
    """Maps values from the first tick to the last onto pixels from `start` to `end`."""

    ticks: list[float]
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log10 if self.logarithmic else float
        low, high = self.ticks[0], self.ticks[-1]
        share = (scale(min(max(value, low), high)) - scale(low)) / (scale(high) - scale(low))
        return round(self.start + share * (self.end - self.start), 1)


def linear_axis(values: Iterable[float], start: float, end: float) -> Axis:
    """From zero, in at most six round steps."""
    top = max((value for value in values if math.isfinite(value)), default=0.0) or 1.0
    unit = 10.0 ** math.floor(math.log10(top / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    return Axis([step * index for index in range(math.ceil(top / step) + 1)], start, end)


def error_axis(errors: Iterable[float], start: float, end: float) -> Axis:
    powers = [math.log10(min(max(error, _ERROR_FLOOR), 1e3)) for error in errors]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    return Axis([10.0**power for power in range(low, high + 1)], start, end, logarithmic=True)


@dataclass(frozen=True)
class Marker:
    """A point at (x, y). Its number is drawn at `label_y`, where it overlaps no other number."""

    number: int
    item: Timed
    x: float
    y: float
    label_y: float


def markers(timed: Sequence[Timed], x_axis: Axis, y_axis: Axis) -> list[Marker]:
    placed: list[Marker] = []
    middle = (y_axis.start + y_axis.end) / 2
    points = [
        (y_axis(item.error), x_axis(item.latency.p50_ms), number, item)
        for number, item in enumerate(timed, 1)
        if item.error is not None
    ]
    # Overlapping labels move towards the middle, so the outermost points are placed first.
    for y, x, number, item in sorted(points, key=lambda point: -abs(point[0] - middle)):
        label_y = y
        while any(
            abs(x - other.x) < _LABEL_WIDTH and abs(label_y - other.label_y) < _LABEL_HEIGHT
            for other in placed
        ):
            label_y += math.copysign(2, middle - y)
        placed.append(Marker(number, item, x, y, label_y))
    return placed
