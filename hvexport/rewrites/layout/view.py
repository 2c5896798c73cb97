"""A tensor seen through an index map, so that reshapes and transposes compose for free.

The index along each axis of a view is a mixed-radix number. Each of its digits has a size, and a
stride in the stored tensor. Reshaping regroups digits and transposing reorders axes; neither moves
data. For example, partitioning a 56-row feature map into windows just reads the row index as the
two digits (8, 7).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Self

import onnx_ir as ir

from hvexport.graph.shapes import Dims, known_dims


@dataclass(frozen=True)
class Digit:
    axis: int
    place: int  # its place value in the index along the axis
    size: int
    stride: int
    home: int
    """Its stride in the home layout: the one that the data had before it was rearranged, and will
    likely return to."""


Layout = list[Digit]
"""Digits in storage order, outermost first."""


@dataclass(frozen=True)
class View:
    base: ir.Value
    dims: Dims
    digits: tuple[Digit, ...]  # by axis, then most significant first; none has size 1

    @classmethod
    def of(cls, value: ir.Value) -> Self:
        sizes = known_dims(value)
        steps = strides(sizes)
        digits = (Digit(axis, 1, n, steps[axis], steps[axis]) for axis, n in enumerate(sizes))
        return cls(value, sizes, tuple(digit for digit in digits if digit.size > 1))

    @classmethod
    def stored(cls, base: ir.Value, sizes: Sequence[int], layout: Layout) -> Self:
        """The view of `base`, which is stored in the order of `layout`."""
        layout = [digit for digit in layout if digit.size > 1]
        steps = strides([digit.size for digit in layout])
        digits = (replace(digit, stride=step) for digit, step in zip(layout, steps, strict=True))
        return cls(base, tuple(sizes), tuple(logical_order(digits)))

    @property
    def layout(self) -> Layout:
        return sorted(self.digits, key=lambda digit: -digit.stride)

    @property
    def is_dense(self) -> bool:
        """Whether the storage order is the logical order of the axes."""
        return self.layout == list(self.digits)

    @property
    def is_home(self) -> bool:
        return self.layout == home_order(self.layout)

    def along(self, *axes: int) -> Layout:
        """The digits of these axes, in logical order."""
        return [digit for digit in self.digits if digit.axis in axes]

    def around(self, *axes: int) -> tuple[Layout, Layout]:
        """A layout with these axes innermost, as (the other axes' digits, these axes' digits).

        If that needs a transpose, the other digits return to their home order in the same step, so
        that the data need not move again.
        """
        inner = [digit for digit in self.layout if digit.axis in axes]
        outer = [digit for digit in self.layout if digit.axis not in axes]
        return (outer if outer + inner == self.layout else home_order(outer)), inner

    def transpose(self, perm: Sequence[int]) -> View:
        digits = (replace(digit, axis=list(perm).index(digit.axis)) for digit in self.digits)
        return View(self.base, tuple(self.dims[i] for i in perm), tuple(logical_order(digits)))

    def reshape(self, sizes: Sequence[int]) -> View | None:
        """None if the new axes cut across digits, as when a transposed 2 x 3 is read as 2 x 3."""
        for joinable in (_follows_everywhere, _follows_in_memory):
            digits = _regroup(_joined(self.digits, joinable), sizes)
            if digits is not None:
                return View(self.base, tuple(sizes), tuple(digits))
        return None


def strides(sizes: Sequence[int]) -> list[int]:
    return [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def size_of(digits: Iterable[Digit]) -> int:
    return prod(digit.size for digit in digits)


def logical_order(digits: Iterable[Digit]) -> Layout:
    return sorted(digits, key=lambda digit: (digit.axis, -digit.place))


def home_order(digits: Iterable[Digit]) -> Layout:
    return sorted(digits, key=lambda digit: -digit.home)


def rehomed(layout: Layout) -> Layout:
    """Recomputes contiguous home strides in the same order, after an operator changed sizes."""
    order = sorted(range(len(layout)), key=lambda index: -layout[index].home)
    homes = dict(zip(order, strides([layout[index].size for index in order]), strict=True))
    return [replace(digit, home=homes[index]) for index, digit in enumerate(layout)]


def _follows_in_memory(outer: Digit, inner: Digit) -> bool:
    return outer.stride == inner.stride * inner.size


def _follows_everywhere(outer: Digit, inner: Digit) -> bool:
    return _follows_in_memory(outer, inner) and outer.home == inner.home * inner.size


def _joined(digits: Sequence[Digit], joinable: Callable[[Digit, Digit], bool]) -> Layout:
    joined: Layout = []
    for digit in digits:
        if joined and joinable(joined[-1], digit):
            digit = replace(digit, size=joined.pop().size * digit.size)
        joined.append(digit)
    return joined


def _regroup(digits: Layout, sizes: Sequence[int]) -> Layout | None:
    """Assigns `digits` to axes of these sizes, innermost first, splitting digits where needed."""
    assigned: Layout = []
    for axis in reversed(range(len(sizes))):
        place = 1
        while place < sizes[axis]:
            digit, remaining = digits.pop(), sizes[axis] // place
            size = min(digit.size, remaining)
            if digit.size % size or remaining % size:
                return None
            if size < digit.size:
                rest = digit.size // size
                digits.append(Digit(0, 1, rest, digit.stride * size, digit.home * size))
            assigned.append(Digit(axis, place, size, digit.stride, digit.home))
            place *= size
    return assigned[::-1]
