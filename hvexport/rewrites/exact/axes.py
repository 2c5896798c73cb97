"""Pooling and resampling one axis at a time, from operators that every target reads alike.

An axis is counted from the end (-1 is the last), so that no function here needs a rank.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from hvexport.runtime.tensor_spec import Array

Emit = Callable[..., ir.Value]
TO_THE_END = int(np.iinfo(np.int32).max)  # OpenVINO computes indices in 32 bits
_PRODUCT_UP_TO = 32  # inputs per tap: beyond this, gathering the taps beats a matrix product


def static_sizes(value: ir.Value | None, start: int = 0) -> list[int] | None:
    """The sizes of the axes from `start` on, if all are known."""
    if value is None or value.shape is None:
        return None
    dims = value.shape.dims[start:]
    sizes = [dim for dim in dims if isinstance(dim, int)]
    return sizes if len(sizes) == len(dims) else None


def _broadcasting(array: Array, axis: int) -> Array:
    """A vector shaped to broadcast along `axis`."""
    return array.reshape(-1, *[1] * (-1 - axis))


def resample(emit: Emit, x: ir.Value, axis: int, weights: Array) -> ir.Value:
    """y[j] = sum of weights[j, i] * x[i] along `axis`, in the cheapest plain form."""
    outputs, inputs = weights.shape
    if outputs == inputs and np.array_equal(weights, np.eye(inputs)):
        return x
    taps = max(int(np.count_nonzero(weights, axis=1).max()), 1)
    if taps > 1 and axis >= -2 and inputs <= _PRODUCT_UP_TO * taps:
        return emit("MatMul", x, weights.T) if axis == -1 else emit("MatMul", weights, x)
    total = None
    for index in np.argsort(weights == 0, axis=1, kind="stable")[:, :taps].T:
        term, weight = emit("Gather", x, index, axis=axis), weights[np.arange(outputs), index]
        if (weight != 1).any():
            term = emit("Mul", term, _broadcasting(weight, axis))
        total = term if total is None else emit("Add", total, term)
    assert total is not None
    return total


def pad(
    emit: Emit, x: ir.Value, before: Sequence[int], after: Sequence[int], fill: float = 0.0
) -> ir.Value:
    """Pads the axes that follow batch and channels."""
    if not any(before) and not any(after):
        return x
    return emit("Pad", x, [0, 0, *before, 0, 0, *after], fill, mode="constant")


def wrap(emit: Emit, x: ir.Value, axis: int, before: int, after: int) -> ir.Value:
    """Circular padding. A negative amount crops, and is applied first."""
    if before < 0 or after < 0:
        x = emit("Slice", x, [max(-before, 0)], [min(after, 0) or TO_THE_END], [axis])
    head = [emit("Slice", x, [-before], [TO_THE_END], [axis])] if before > 0 else []
    tail = [emit("Slice", x, [0], [after], [axis])] if after > 0 else []
    return emit("Concat", *head, x, *tail, axis=axis) if head or tail else x


def ceil_padding(after: int, span: int, stride: int) -> int:
    """The end padding with which rounding down gives the windows of `ceil_mode`, at any size.

    A last window may overhang by less than a stride, but never starts in the padding.
    """
    return min(after + stride - 1, max(span - 1, after))


def window_table(
    size: int, count: int, kernel: int, stride: int, before: int, dilation: int
) -> tuple[Array, Array]:
    """The index that each of `count` windows reads at each step, and which are in bounds."""
    table = np.arange(count)[:, None] * stride - before + np.arange(kernel) * dilation
    return table, (table >= 0) & (table < size)


def clamped(table: Array, inside: Array) -> Array:
    """Repeats a window's first real index in place of padding, which no maximum notices."""
    first = np.take_along_axis(table, inside.argmax(1)[:, None], 1)
    return np.where(inside, table, first)


def window_argmax(
    emit: Emit, x: ir.Value, sizes: ir.Value, tables: Sequence[Array | ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """The maxima over windows of the last axes, and where in the flattened map each first is.

    The least position among equal values is taken, since runtimes break ties in ArgMax differently.
    """
    count = emit("ReduceProd", sizes, keepdims=0)
    places = emit("Reshape", emit("Range", 0, count, 1), sizes)
    for axis in range(-1, -len(tables) - 1, -1):
        windows = emit("Gather", x, tables[axis], axis=axis)
        x = emit("ReduceMax", windows, [axis], keepdims=0)
        winners = emit("Equal", windows, emit("Unsqueeze", x, [axis]))
        found = emit("Where", winners, emit("Gather", places, tables[axis], axis=axis), count)
        places = emit("ReduceMin", found, [axis], keepdims=0)
    return x, places
