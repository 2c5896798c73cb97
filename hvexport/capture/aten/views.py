"""Operators that only reshape, cast or slice, with constant shapes where the trace has them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.capture.aten.call import Call, Size, fixed_shape, per_axis, rank, shape_of, translates
from hvexport.capture.torch_internals import torch_dtype_to_onnx_dtype
from hvexport.rewrites.exact.axes import TO_THE_END


@translates("alias", "clone", "contiguous", "detach", "detach_", "lift_fresh_copy")
def same(op: Call, x: ir.Value, *_: Any) -> ir.Value:
    return op("Identity", x)


@translates("dropout", "feature_dropout", "alpha_dropout")
def dropout(op: Call, x: ir.Value, rate: float, training: bool) -> ir.Value | None:
    return None if training and rate else op("Identity", x)


@translates("to.dtype", "to.dtype_layout", "to.device", "to.other", "type_as", "_to_copy")
def convert(op: Call, x: ir.Value, *_: Any) -> ir.Value:
    dtype = torch_dtype_to_onnx_dtype(op.result.dtype)
    return op("Identity", x) if dtype == x.dtype else op("Cast", x, to=int(dtype))


@translates("flatten.using_ints", "unflatten.int", "unsqueeze", "view_as", "reshape_as")
def to_traced_shape(op: Call, x: ir.Value, *_: Any) -> ir.Value | None:
    target = fixed_shape(op.result.shape)
    if target is None or 0 in target:
        return None
    return op("Reshape", x, np.array(target, np.int64))


@translates("view", "reshape", "_unsafe_view")
def reshape(op: Call, x: ir.Value, sizes: Sequence[Size]) -> ir.Value | None:
    if 0 in (size for size in sizes if isinstance(size, int)):
        return None
    return to_traced_shape(op, x) or op("Reshape", x, op.vector(sizes))


@translates("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(op: Call, x: ir.Value, dims: int | Sequence[int] | None = None) -> ir.Value:
    """Removes only axes of static size 1. A dynamic batch axis stays, even when it is 1."""
    named = range(rank(x)) if dims is None else per_axis(dims, 1)
    axes = [axis for axis in named if rank(x) and shape_of(x)[axis] == 1]
    if not axes:
        return op("Identity", x)
    return to_traced_shape(op, x) or op("Squeeze", x, axes)


@translates("slice.Tensor")
def slice_(
    op: Call, x: ir.Value, dim: int, start: Size | None, end: Size | None, step: Size
) -> ir.Value:
    end = TO_THE_END if end is None else min(end, TO_THE_END) if isinstance(end, int) else end
    if not start and isinstance(end, int) and (end, step) == (TO_THE_END, 1):
        return op("Identity", x)
    bounds = (op.vector([bound]) for bound in (start or 0, end, dim % rank(x), step))
    return op("Slice", x, *bounds)


@translates("split.Tensor", "split_with_sizes", "chunk")
def split(op: Call, x: ir.Value, _: Any, dim: int) -> list[ir.Value] | None:
    sizes = [part.shape[dim] for part in op.result]
    if not all(isinstance(size, int) for size in sizes):
        return None
    return op.several("Split", len(sizes), x, sizes, axis=dim % rank(x))


@translates("unbind.int")
def unbind(op: Call, x: ir.Value, dim: int) -> list[ir.Value]:
    count, axis = len(op.result), dim % rank(x)
    parts = op.several("Split", count, x, [1] * count, axis=axis)
    return [op("Squeeze", part, [axis]) for part in parts]


@translates("expand")
def expand(op: Call, x: ir.Value, sizes: Sequence[Size], _: bool) -> ir.Value:
    return op("Expand", x, op.vector([abs(n) if isinstance(n, int) else n for n in sizes]))
