"""Padding, shifting and cutting into windows, as plain data movement with constant indices."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from hvexport.capture.aten.call import Call, Size, fixed_shape, per_axis, rank, shape_of, translates
from hvexport.rewrites.exact import axes
from hvexport.runtime.tensor_spec import Array

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}


@translates("pad")
def pad(op: Call, x: ir.Value, amounts: Sequence[Size], mode: str, fill: float | None) -> ir.Value:
    sides = [*amounts, *[0] * (2 * rank(x) - len(amounts))]  # in pairs, from the last axis
    if all(isinstance(side, int) and side == 0 for side in sides):
        return op("Identity", x)
    if mode == "circular":
        for i in range(len(amounts) // 2):
            before, after = sides[2 * i : 2 * i + 2]
            assert isinstance(before, int) and isinstance(after, int)
            x = axes.wrap(op, x, -1 - i, before, after)
        return x
    assert x.dtype is not None
    filling = [op("Constant", value=ir.tensor(np.array(fill, x.dtype.numpy())))] if fill else []
    pads = op.vector(sides[-2::-2] + sides[::-2])
    return op("Pad", x, pads, *filling, mode=_PAD_MODES[mode])


@translates("roll")
def roll(op: Call, x: ir.Value, shifts: Sequence[Size], dims: Sequence[int]) -> ir.Value | None:
    if not dims:
        return None
    y = x
    for shift, dim in zip(per_axis(shifts, 1), per_axis(dims, 1), strict=True):
        size, axis = op.size(x, dim), dim % rank(x)
        if isinstance(shift, int) and isinstance(size, int):
            if not shift % size:
                continue
            cut = op.vector([-shift % size])
        else:
            turned = op("Mod", op("Neg", shift), size)
            cut = op.vector([op("Mod", op("Add", turned, size), size)])
        tail = op("Slice", y, cut, [axes.TO_THE_END], [axis])
        y = op("Concat", tail, op("Slice", y, [0], cut, [axis]), axis=axis)
    return op("Identity", y)


def _windows(op: Call, x: ir.Value, axis: int, size: int, table: Array) -> ir.Value:
    """The windows along `axis`, end to end. Windows that tile the axis exactly need no Gather."""
    if np.array_equal(table.ravel(), np.arange(size)):
        return x
    return op("Gather", x, table.ravel(), axis=axis)


@translates("unfold")
def unfold(op: Call, x: ir.Value, dim: int, kernel: int, stride: int) -> ir.Value | None:
    axis, target = dim % rank(x), fixed_shape(op.result.shape)
    size = shape_of(x)[axis]
    if target is None or not isinstance(size, int):
        return None
    table, _ = axes.window_table(size, target[axis], kernel, stride, 0, 1)
    target.insert(axis + 1, target.pop())
    y = op("Reshape", _windows(op, x, axis, size, table), target)
    return op("Transpose", y, perm=[*range(axis + 1), *range(axis + 2, len(target)), axis + 1])


@translates("im2col")
def image_to_columns(op: Call, x: ir.Value, *settings: Sequence[int]) -> ir.Value | None:
    kernel, dilation, padding, stride = (per_axis(setting, 2) for setting in settings)
    sizes, target = axes.static_sizes(x, -3), fixed_shape(op.result.shape)
    if sizes is None or target is None:
        return None
    if any(padding):
        x = op("Pad", x, [*[0] * (rank(x) - 2), *padding] * 2)
    split = [-1, sizes[0]]
    for i in range(2):
        size = sizes[i + 1] + 2 * padding[i]
        count = (size - (kernel[i] - 1) * dilation[i] - 1) // stride[i] + 1
        table, _ = axes.window_table(size, count, kernel[i], stride[i], 0, dilation[i])
        x = _windows(op, x, i - 2, size, table)
        split += table.shape
    return op("Reshape", op("Transpose", op("Reshape", x, split), perm=[0, 1, 3, 5, 2, 4]), target)


@translates("col2im")
def columns_to_image(
    op: Call, x: ir.Value, output_size: Sequence[Size], *settings: Sequence[int]
) -> ir.Value:
    kernel, dilation, padding, stride = (per_axis(setting, 2) for setting in settings)
    batched = rank(x) == 3
    columns = x if batched else op("Unsqueeze", x, [0])
    window = {"dilations": dilation, "pads": padding * 2, "strides": stride}
    image = op("Col2Im", columns, op.vector(per_axis(output_size, 2)), kernel, **window)
    return image if batched else op("Squeeze", image, [0])
