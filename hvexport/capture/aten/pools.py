"""Pooling that ONNX has no operator for: adaptive pools, `divisor_override` and unpooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.capture.aten.call import Call, Size, per_axis, rank, translates
from hvexport.rewrites.exact import axes
from hvexport.runtime.tensor_spec import Array


def _names(*stems: str) -> list[str]:
    return [stem.format(count) for stem in stems for count in (1, 2, 3)]


def _axes_pooled(op: Call) -> int:
    return next(int(char) for char in op.target.name() if char.isdigit())


def _pool(op: Call, op_type: str, x: ir.Value, batched: bool, **attrs: Any) -> ir.Value:
    """PyTorch's pools also take a feature map with no batch axis."""
    if batched:
        return op(op_type, x, **attrs)
    return op("Squeeze", op(op_type, op("Unsqueeze", x, [0]), **attrs), [0])


@translates(*_names("avg_pool{}d"))
def average_pool(
    op: Call,
    x: ir.Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil: bool,
    counted: bool,
    divisor: int | None = None,
) -> ir.Value:
    count = _axes_pooled(op)
    kernel, stride, padding = (per_axis(n, count) for n in (kernel, stride or kernel, padding))
    window = {"kernel_shape": kernel, "strides": stride}
    batched = rank(x) == count + 2
    if divisor is None:
        modes = {"ceil_mode": int(ceil), "count_include_pad": int(counted)}
        return _pool(op, "AveragePool", x, batched, pads=padding * 2, **window, **modes)
    # With explicit zero padding, every window averages the same number of values.
    after = list(map(axes.ceil_padding, padding, kernel, stride, strict=True)) if ceil else padding
    if any(after):
        leading = [0] * (rank(x) - count)
        x = op("Pad", x, [*leading, *padding, *leading, *after])
    return op("Mul", _pool(op, "AveragePool", x, batched, **window), math.prod(kernel) / divisor)


def _bins(op: Call, size: Size, count: Size) -> tuple[ir.Value, ir.Value]:
    """Where each adaptive window starts and ends, as columns computed at run time."""
    steps = op("Unsqueeze", op("Range", 0, count, 1), [1])
    scaled = op("Mul", steps, size)
    ends = op("Div", op("Add", scaled, op("Sub", op("Add", size, count), 1)), count)
    return op("Div", scaled, count), ends


def _known_bins(size: int, count: int) -> tuple[Array, Array]:
    steps = np.arange(count)[:, None]
    return steps * size // count, -(-(steps + 1) * size // count)


def _even_kernel(op: Call, x: ir.Value, wanted: Sequence[Size]) -> list[int] | None:
    """The kernel of the ordinary pool that does the same, if there is one."""
    kernel = []
    for axis, count in enumerate(wanted, -len(wanted)):
        size = op.size(x, axis)
        if not isinstance(size, int) or not isinstance(count, int) or size % count:
            return None
        kernel.append(size // count)
    return kernel


@translates(*_names("adaptive_avg_pool{}d"), "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_average(op: Call, x: ir.Value, output_size: Sequence[Size]) -> ir.Value:
    wanted = per_axis(output_size, _axes_pooled(op))
    batched = rank(x) == len(wanted) + 2
    if all(isinstance(count, int) and count == 1 for count in wanted):
        return _pool(op, "GlobalAveragePool", x, batched)
    if kernel := _even_kernel(op, x, wanted):
        return _pool(op, "AveragePool", x, batched, kernel_shape=kernel, strides=kernel)
    y = x
    for axis, count in enumerate(wanted, -len(wanted)):
        size = op.size(x, axis)
        if isinstance(size, int) and isinstance(count, int):
            starts, ends = _known_bins(size, count)
            inside = (np.arange(size) >= starts) & (np.arange(size) < ends)
            y = axes.resample(op, y, axis, inside / (ends - starts))
            continue
        first, last = _bins(op, size, count)
        indices = op("Range", 0, size, 1)
        members = op("And", op("GreaterOrEqual", indices, first), op("Less", indices, last))
        weights = op("Div", op("CastLike", members, x), op("CastLike", op("Sub", last, first), x))
        order = list(range(rank(x)))
        order[axis], order[-2] = order[-2], order[axis]
        y = op("Transpose", op("MatMul", weights, op("Transpose", y, perm=order)), perm=order)
    return op("Identity", y)


def _adaptive_table(op: Call, size: Size, count: Size) -> Array | ir.Value:
    """Each window's indices. A shorter window is padded by repeating its last index."""
    if isinstance(size, int) and isinstance(count, int):
        starts, ends = _known_bins(size, count)
        return np.asarray(np.minimum(starts + np.arange((ends - starts).max()), ends - 1))
    first, last = _bins(op, size, count)
    steps = op("Range", 0, op("ReduceMax", op("Sub", last, first), keepdims=0), 1)
    return op("Min", op("Add", first, steps), op("Sub", last, 1))


@translates(*_names("adaptive_max_pool{}d"))
def adaptive_max(op: Call, x: ir.Value, output_size: Sequence[Size]) -> list[ir.Value]:
    """The indices are dropped later, unless something reads them."""
    wanted = per_axis(output_size, _axes_pooled(op))
    pooled = range(-len(wanted), 0)
    sizes = [op.size(x, axis) for axis in pooled]
    tables = [_adaptive_table(op, *pair) for pair in zip(sizes, wanted, strict=True)]
    maxima, indices = axes.window_argmax(op, x, op.vector(sizes), tables)
    if all(isinstance(count, int) and count == 1 for count in wanted):
        maxima = op("ReduceMax", x, list(pooled), keepdims=1)
    elif kernel := _even_kernel(op, x, wanted):
        batched = rank(x) == len(wanted) + 2
        maxima = _pool(op, "MaxPool", x, batched, kernel_shape=kernel, strides=kernel)
    return [maxima, indices]


@translates(*_names("max_pool{}d_with_indices"))
def max_pool_with_indices(
    op: Call,
    x: ir.Value,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    _ceil: bool,
) -> Sequence[ir.Value] | None:
    count = _axes_pooled(op)
    sizes = axes.static_sizes(x, -count)
    if sizes is None:
        return None
    settings = (per_axis(n, count) for n in (kernel, stride or kernel, padding, dilation))
    windows = zip(sizes, op.result[0].shape[-count:], *settings, strict=True)
    tables = [axes.clamped(*axes.window_table(*window)) for window in windows]
    return axes.window_argmax(op, x, op.vector(sizes), tables)


@translates("max_unpool2d", "max_unpool3d")
def max_unpool(
    op: Call, x: ir.Value, indices: ir.Value, output_size: Sequence[Size], *_: Any
) -> ir.Value:
    kept = rank(x) - len(output_size)
    shape = op("Concat", op("Shape", x, end=kept), op.vector(output_size), axis=0)
    flat = [0] * kept + [-1]
    zeros = op("Reshape", op("Expand", 0.0, shape), flat)
    spread = op(
        "ScatterElements", zeros, *(op("Reshape", v, flat) for v in (indices, x)), axis=kept
    )
    return op("Reshape", spread, shape)
