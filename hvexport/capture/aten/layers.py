"""Linear, convolution, norms and attention, as the simple patterns that the rewrites match."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.capture.aten.call import Call, Size, fixed_shape, per_axis, rank, shape_of, translates

Optional = ir.Value | None


@translates("linear")
def linear(op: Call, x: ir.Value, weight: ir.Value, bias: Optional) -> ir.Value | None:
    if rank(weight) != 2:
        return None
    product = op("MatMul", x, op("Transpose", weight, perm=[1, 0]))
    return product if bias is None else op("Add", product, bias)


@translates("conv1d", "conv2d", "conv3d")
def convolution(
    op: Call,
    x: ir.Value,
    weight: ir.Value,
    bias: Optional,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    groups: Size,
) -> ir.Value | None:
    count = rank(weight) - 2
    if rank(x) != rank(weight) or not all(isinstance(n, int) for n in (*padding, groups)):
        return None
    return op(
        "Conv",
        *(x, weight) if bias is None else (x, weight, bias),
        strides=per_axis(stride, count),
        pads=per_axis(padding, count) * 2,
        dilations=per_axis(dilation, count),
        group=groups,
    )


def _filled(op: Call, x: ir.Value, axes: range, fill: float) -> ir.Value:
    sizes = [op.size(x, axis) for axis in axes]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes):
        return op.const(np.full(known, fill))
    return op("Expand", fill, op.vector(sizes))


@translates("batch_norm")
def batch_norm(
    op: Call,
    x: ir.Value,
    weight: Optional,
    bias: Optional,
    mean: Optional,
    variance: Optional,
    training: bool,
    _momentum: float,
    epsilon: float,
    _cudnn: bool,
) -> ir.Value | None:
    if training:
        return None
    weight = weight or _filled(op, x, range(1, 2), 1.0)
    bias = bias or _filled(op, x, range(1, 2), 0.0)
    return op("BatchNormalization", x, weight, bias, mean, variance, epsilon=float(epsilon))


@translates("layer_norm")
def layer_norm(
    op: Call,
    x: ir.Value,
    shape: Sequence[Size],
    weight: Optional,
    bias: Optional,
    epsilon: float,
    _cudnn: bool,
) -> ir.Value:
    weight = weight or _filled(op, x, range(-len(shape), 0), 1.0)
    affine = [weight] if bias is None else [weight, bias]
    return op("LayerNormalization", x, *affine, axis=-len(shape), epsilon=float(epsilon))


@translates("group_norm")
def group_norm(
    op: Call, x: ir.Value, groups: int, weight: Optional, bias: Optional, epsilon: float, _: bool
) -> ir.Value:
    """Emits the same pattern as other exporters do, so that one rewrite handles them all."""
    y = op("Reshape", x, [0, groups, -1])
    y = op("InstanceNormalization", y, np.ones(groups), np.zeros(groups), epsilon=float(epsilon))
    y = op("Reshape", y, fixed_shape(shape_of(x)) or op("Shape", x))
    for op_type, term in (("Mul", weight), ("Add", bias)):
        if term is not None:
            y = op(op_type, y, op("Reshape", term, [-1, *[1] * (rank(x) - 2)]))
    return y


@translates("gelu")
def gelu(op: Call, x: ir.Value, approximate: str) -> ir.Value | None:
    return op("Gelu", x, approximate=approximate) if op.opset >= 20 else None


@translates("mean.dim")
def mean(op: Call, x: ir.Value, dims: Sequence[int] | None, keep: bool, *_: Any) -> ir.Value | None:
    if not dims or x.dtype != ir.DataType.FLOAT or op.result.element_size() != 4:
        return None
    return op("ReduceMean", x, list(dims), keepdims=int(keep))


@translates("var.dim", "var.correction")
def variance(
    op: Call, x: ir.Value, dims: Sequence[int] | None, correction: float | None, keep: bool
) -> ir.Value:
    """`correction` is 1 by default, and `var.dim` passes `unbiased` in its place."""
    axes = list(dims or range(rank(x)))
    deviation = op("Sub", x, op("ReduceMean", x, axes, keepdims=1))
    biased = op("ReduceMean", op("Mul", deviation, deviation), axes, keepdims=int(keep))
    lost = 1.0 if correction is None else float(correction)
    if not lost:
        return biased
    sizes = [op.size(x, axis) for axis in axes]
    known = [size for size in sizes if isinstance(size, int)]
    if len(known) == len(sizes):
        return op("Mul", biased, math.prod(known) / (math.prod(known) - lost))
    count = op("CastLike", op("ReduceProd", op.vector(sizes), keepdims=0), x)
    return op("Mul", biased, op("Div", count, op("Sub", count, lost)))


@translates("var_mean.dim", "var_mean.correction")
def variance_and_mean(
    op: Call, x: ir.Value, dims: Sequence[int] | None, correction: float | None, keep: bool
) -> list[ir.Value]:
    average = op("ReduceMean", x, list(dims or range(rank(x))), keepdims=int(keep))
    return [variance(op, x, dims, correction, keep), average]


@translates("scaled_dot_product_attention")
def attention(
    op: Call,
    query: ir.Value,
    key: ir.Value,
    value: ir.Value,
    mask: Optional,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> ir.Value | None:
    """A query whose keys are all masked gets zeros, as in PyTorch, not an average or NaN."""
    head, heads = shape_of(query)[-1], [shape_of(x)[-3] for x in (query, key) if grouped]
    counts = [size for size in heads if isinstance(size, int)]
    if dropout or causal or not isinstance(head, int) or counts != heads:
        return None
    if grouped:
        shared = np.arange(counts[0]) * counts[1] // counts[0]
        key, value = (op("Gather", x, shared, axis=-3) for x in (key, value))
    last = rank(query) - 1 if grouped else rank(key) - 1
    query = op("Mul", query, head**-0.5 if scale is None else float(scale))
    scores = op("MatMul", query, op("Transpose", key, perm=[*range(last - 1), last, last - 1]))
    if mask is None:
        return op("MatMul", op("Softmax", scores, axis=-1), value)
    visible = mask if mask.dtype == ir.DataType.BOOL else op("Greater", mask, -math.inf)
    mask = op("Where", mask, 0.0, -math.inf) if visible is mask else mask
    # Not the mask's own maximum, for which OpenVINO gives the lowest finite number.
    attends = op("Greater", op("ReduceMax", op("Where", visible, 1.0, 0.0), [-1], keepdims=1), 0.0)
    weights = op("Softmax", op("Add", scores, op("Where", attends, mask, 0.0)), axis=-1)
    return op("Where", attends, op("MatMul", weights, value), 0.0)


@translates("amax", "amin")
def extreme_of_all(call: Call, x: ir.Value, axes: list[int], keep: bool) -> ir.Value | None:
    """Reduces over all axes, which the stock translation cannot do without a list of them."""
    op_type = "ReduceMax" if "amax" in str(call.target) else "ReduceMin"
    return None if axes else call(op_type, x, keepdims=int(keep))
