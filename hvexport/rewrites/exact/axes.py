"""Pooling and resampling one axis at a time, using operators on which all targets agree.

An axis is counted from the end (-1 is the last), so that no function here needs a rank.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from hvexport.runtime.tensor_spec import Array

Emit = Callable[..., ir.Value]
TO_THE_END = int(np.iinfo(np.int32).max)  # OpenVINO computes indices in 32 bits
_MAX_MATMUL_INPUTS_PER_TAP = 32  # beyond this, gathering the taps is faster than a MatMul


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
    """y[j] = sum of weights[j, i] * x[i] along `axis`, as a MatMul or as Gathers if cheaper."""
    outputs, inputs = weights.shape
    if outputs == inputs and np.array_equal(weights, np.eye(inputs)):
        return x
    taps = max(int(np.count_nonzero(weights, axis=1).max()), 1)
    if taps > 1 and axis >= -2 and inputs <= _MAX_MATMUL_INPUTS_PER_TAP * taps:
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
    """Replaces padding with each window's first in-bounds index, which cannot change a maximum."""
    first = np.take_along_axis(table, inside.argmax(1)[:, None], 1)
    return np.where(inside, table, first)


def window_argmax(
    emit: Emit, x: ir.Value, sizes: ir.Value, tables: Sequence[Array | ir.Value]
) -> tuple[ir.Value, ir.Value]:
    """The maxima of windows over the last axes, and their indices in the flattened feature map.

    Ties go to the lowest index. ArgMax is not used, since runtimes break its ties differently.
    """
    count = emit("ReduceProd", sizes, keepdims=0)
    positions = emit("Reshape", emit("Range", 0, count, 1), sizes)
    for axis in range(-1, -len(tables) - 1, -1):
        windows = emit("Gather", x, tables[axis], axis=axis)
        x = emit("ReduceMax", windows, [axis], keepdims=0)
        winners = emit("Equal", windows, emit("Unsqueeze", x, [axis]))
        found = emit("Where", winners, emit("Gather", positions, tables[axis], axis=axis), count)
        positions = emit("ReduceMin", found, [axis], keepdims=0)
    return x, positions
