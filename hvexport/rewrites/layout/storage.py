"""Tracks a graph's views, and emits the data-movement ops that materialize a view as a tensor."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import prod
from typing import Any, Literal

import onnx_ir as ir

from hvexport.graph.data_movement import unshaped
from hvexport.graph.edit import Emitter, attributes, constant
from hvexport.graph.shapes import Dims, dims, known_dims, reshape, shaped
from hvexport.rewrites.layout.permutation import steps
from hvexport.rewrites.layout.view import Layout, View, logical_order, size_of, strides

Pointwise = Literal["conv", "attention", "matmul"]


@dataclass(frozen=True)
class LayoutStyle:
    pointwise: Pointwise = "attention"
    """Which 1x1 and patch convolutions become MatMuls: none, those from the first attention on,
    or all."""
    max_rank: int = 5
    rows_outermost: bool = False
    """Attention reads (tokens, windows, heads, channels) through a Transpose, for a target that can
    do so without a copy. Splitting heads then moves no data."""
    leading_one: bool = True
    """Tokens are (1, rows, channels) rather than (rows, channels)."""


class Storage:
    emit: Emitter
    """Adds nodes in front of the one being rewritten."""

    def __init__(self, style: LayoutStyle, token_region: set[ir.Node]) -> None:
        self.style, self.token_region = style, token_region
        self.views: dict[ir.Value, View] = {}
        self.tokens: set[ir.Value] = set()
        self._emitted: dict[Hashable, ir.Value] = {}
        self._ages: dict[ir.Value, int] = {}

    def view(self, value: ir.Value | None) -> View:
        assert value is not None
        return self.views.get(value) or View.of(value)

    def define(self, value: ir.Value, base: ir.Value, layout: Layout) -> None:
        """Records that `value` is `base` read through `layout`."""
        self.views[value] = View.stored(base, known_dims(value), layout)
        self._ages.setdefault(base, len(self._ages))

    def leader(self, views: Iterable[View]) -> View:
        """The operand whose layout the others adopt.

        Prefers one in its home layout (see `Digit.home`), then one that Linears can read directly,
        then the oldest, which in a residual block is the residual stream.
        """
        return min(views, key=lambda v: (not v.is_home, v.base not in self.tokens, self.age(v)))

    def age(self, view: View) -> int:
        return self._ages.get(view.base, -1)

    def reshaped(self, view: View, sizes: Sequence[int]) -> View:
        result = view.reshape(sizes) or View.of(self.dense(view)).reshape(sizes)
        assert result is not None
        return result

    def dense(self, view: View, sizes: Sequence[int] | None = None) -> ir.Value:
        """A tensor with the view's elements in logical order, in its shape or in `sizes`."""
        sizes = view.dims if sizes is None else tuple(sizes)
        if (array := constant(view.base)) is not None and view.base.is_initializer():
            if view.is_dense and array.shape == sizes:
                return view.base
            stored = view.layout
            array = array.reshape([digit.size for digit in stored])
            return self.emit.const(array.transpose(_perm(view)).reshape(sizes))
        value = view.base
        for step in steps([d.size for d in view.layout], _perm(view), self.style.max_rank):
            value = self._transpose(value, *step)
        return self.reshape(value, sizes)

    def arrange(self, view: View, layout: Layout, sizes: Sequence[int]) -> ir.Value:
        """Materializes `view` as a tensor of shape `sizes`, stored in the order of `layout`.

        The digits of `layout` may come from another view with the same axes.
        """
        split = logical_order(layout)
        view = self.reshaped(view, [digit.size for digit in split])
        return self.dense(view.transpose([split.index(digit) for digit in layout]), sizes)

    def reshape(self, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
        if dims(value) == tuple(sizes):
            return value
        key = (unshaped(value), tuple(sizes))
        if key not in self._emitted:
            self._emitted[key] = reshape(self.emit, value, sizes)
        return self._emitted[key]

    def transpose(self, value: ir.Value, perm: Sequence[int]) -> ir.Value:
        """Emits exactly this Transpose, without merging any axes."""
        key = (value, *perm)
        if key not in self._emitted:
            sizes = [known_dims(value)[axis] for axis in perm]
            self._emitted[key] = shaped(
                self.emit("Transpose", value, perm=list(perm)), sizes, value
            )
        return self._emitted[key]

    def matrix(self, rows: Layout, width: int) -> list[int]:
        """The shape in which Linears and norms work."""
        return [*[1] * self.style.leading_one, size_of(rows), width]

    def again(
        self, node: ir.Node, inputs: Sequence[Any], sizes: Sequence[int], **changes: Any
    ) -> ir.Value:
        """Emits a copy of `node` on other inputs, with an output of shape `sizes`."""
        attrs = {**attributes(node), **changes}
        copy = self.emit.node(node.op_type, inputs, domain=node.domain, **attrs)
        return shaped(copy.outputs[0], sizes, node.outputs[0])

    def _transpose(self, value: ir.Value, sizes: Dims, perm: tuple[int, ...]) -> ir.Value:
        key = (unshaped(value), sizes, perm)
        if key not in self._emitted:
            if (finer := _refined(known_dims(value), sizes, perm, self.style.max_rank)) is not None:
                sizes, perm = known_dims(value), finer
            self._emitted[key] = self.transpose(self.reshape(value, sizes), perm)
        return self._emitted[key]


def runs(layout: Layout, kinds: Sequence[Hashable], like: Dims = ()) -> list[tuple[int, Any]]:
    """A shape for `layout` in which no axis mixes kinds of digit, as (size, kind) pairs.

    The shape `like` is used if it qualifies, which saves a Reshape.
    """
    grouped = [
        (size_of(digit for digit, _ in group), kind)
        for kind, group in groupby(zip(layout, kinds, strict=True), key=lambda pair: pair[1])
    ]
    bounds = strides([size for size, _ in grouped])
    if prod(like) != prod(size for size, _ in grouped) or not set(bounds) <= {*strides(like)}:
        return grouped
    return [
        (size, next(k for (_, k), low in zip(grouped, bounds, strict=True) if low <= step))
        if size > 1
        else (1, None)
        for size, step in zip(like, strides(like), strict=True)
    ]


def _perm(view: View) -> list[int]:
    stored = view.layout
    return [stored.index(digit) for digit in view.digits]


def _refined(have: Dims, sizes: Dims, perm: Dims, max_rank: int) -> Dims | None:
    """Adapts `perm` to a tensor of shape `have`, if its axes only subdivide those of `sizes`."""
    bounds = strides(sizes)
    if len(have) > max_rank or not set(bounds) <= {*strides(have)}:
        return None
    group = [next(g for g, low in enumerate(bounds) if low <= step) for step in strides(have)]
    leading = next(axis for axis, size in enumerate(have) if size > 1)
    rest = sorted(range(leading, len(have)), key=lambda axis: perm.index(group[axis]))
    return (*range(leading), *rest)
