"""Fuses a hand-written LayerNorm into LayerNormalization, whose sums do not overflow in FP16.

    (x - mean) / sqrt(variance + epsilon) * weight + bias  ->  LayerNormalization

1. The division may be a product with a reciprocal or a power of -1/2. A mean may be a scaled sum.
2. The variance may be unbiased, or the mean square minus the squared mean, clamped or not.
3. A norm over axes other than the last, as on channels-first data, goes between two Transposes.
4. Dividing by `std + epsilon` is a different function, and is left alone.
"""

import math

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    constant,
    nodes,
    operand,
    operands,
    producer,
    replace,
    sole_consumer,
)
from hvexport.runtime.tensor_spec import Array


def fuse_layer_norms(model: ir.Model) -> int:
    return sum(_fuse(node) for node in nodes(model.graph, "Div", "Mul"))


def _fuse(node: ir.Node) -> bool:
    for centred, radicand in _quotients(node):
        found = _centring(centred)
        variance, epsilon = _with_scalar(radicand, "Add")
        if found is None or epsilon is None:
            continue
        x, axes = found
        factor = _variance_factor(variance, x, axes)
        if factor is not None and factor > 0 and x.dtype == ir.DataType.FLOAT:
            _emit(node, x, axes, epsilon / factor, factor**-0.5)
            return True
    return False


def _quotients(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read `node` as a / sqrt(b)."""
    a, b = operands(node)
    if node.op_type == "Div":
        ways = [(a, _root_of(b))]
    else:
        ways = [(a, _inverse_root_of(b)), (b, _inverse_root_of(a))]
    return [(top, bottom) for top, bottom in ways if bottom is not None]


def _root_of(value: ir.Value) -> ir.Value | None:
    root = producer(value, "Sqrt")
    return operands(root)[0] if root else _base(value, 0.5)


def _inverse_root_of(value: ir.Value) -> ir.Value | None:
    node = producer(value, "Reciprocal", "Div", "Mul")
    if node is None:
        return _base(value, -0.5)
    if node.op_type == "Mul":  # PyTorch's `1 / x` is reciprocal(x) * 1
        rest, factor = _with_scalar(value, "Mul")
        return _inverse_root_of(rest) if factor == 1 else None
    inverts = node.op_type == "Reciprocal" or _scalar(node.inputs[0]) == 1
    return _root_of(operands(node)[-1]) if inverts else None


def _scalar(value: ir.Value | None) -> float | None:
    array = constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def _with_scalar(value: ir.Value, op_type: str) -> tuple[ir.Value, float | None]:
    """Splits `value` into `rest` and `scalar` if it is op(rest, scalar)."""
    if node := producer(value, op_type):
        a, b = operands(node)
        if _scalar(b) is not None:
            return a, _scalar(b)
        if op_type in ("Add", "Mul", "Max") and _scalar(a) is not None:
            return b, _scalar(a)
    return value, None


def _base(value: ir.Value, exponent: float) -> ir.Value | None:
    base, found = _with_scalar(value, "Pow")
    product = producer(value, "Mul")
    if exponent == 2 and product and _same(*operands(product)):
        return operands(product)[0]
    return base if found == exponent else None


def _same(a: ir.Value, b: ir.Value) -> bool:
    return a is b or (_centring(a) is not None and _centring(a) == _centring(b))


Axes = tuple[int, ...]


def _mean(value: ir.Value) -> tuple[ir.Value, Axes, float] | None:
    """Reads `value` as factor * mean(x, axes), with the axes kept."""
    for op_type, power in (("Mul", 1), ("Div", -1)):
        rest, scalar = _with_scalar(value, op_type)
        if scalar and (inner := _mean(rest)):
            return inner[0], inner[1], inner[2] * scalar**power
    node = producer(value, "ReduceMean", "ReduceSum")
    if node is None or not attribute(node, "keepdims", 1):
        return None
    x, named = operands(node)[0], constant(operand(node, 1))
    if named is None or not named.size or x.shape is None:
        return None
    axes = tuple(sorted(int(axis) % len(x.shape) for axis in named.ravel()))
    sizes = [size for axis in axes if isinstance(size := x.shape[axis], int)]
    if len(sizes) < len(axes):
        return None
    return x, axes, math.prod(sizes) if node.op_type == "ReduceSum" else 1


def _true_mean(value: ir.Value | None) -> tuple[ir.Value, Axes] | None:
    mean = _mean(value) if value else None
    return mean[:2] if mean and math.isclose(mean[2], 1, rel_tol=1e-6) else None


def _centring(value: ir.Value) -> tuple[ir.Value, Axes] | None:
    """Reads `value` as x - mean(x, axes)."""
    node = producer(value, "Sub")
    mean = _true_mean(node.inputs[1]) if node else None
    return mean if node and mean and mean[0] is node.inputs[0] else None


def _variance_factor(value: ir.Value, x: ir.Value, axes: Axes) -> float | None:
    """The factor f such that `value` is f * variance(x, axes), or None if there is none."""
    clip = producer(value, "Clip")
    if clip and _scalar(operand(clip, 1)) == 0 and operand(clip, 2) is None:
        value = operands(clip)[0]
    elif (floored := _with_scalar(value, "Max"))[1] == 0:
        value = floored[0]
    if difference := producer(value, "Sub"):
        mean_square, squared_mean = operands(difference)
        squares = _true_mean(mean_square)
        matches = squares and (_base(squares[0], 2), squares[1]) == (x, axes)
        return 1 if matches and _true_mean(_base(squared_mean, 2)) == (x, axes) else None
    mean = _mean(value)
    deviation = _base(mean[0], 2) if mean and mean[1] == axes else None
    return mean[2] if mean and deviation and _centring(deviation) == (x, axes) else None


def _affine(value: ir.Value, op_type: str, shape: list[int]) -> tuple[ir.Value, Array | None]:
    """Absorbs the next node, if it applies a constant that broadcasts to `shape`."""
    node = sole_consumer(value, op_type)
    array = constant(node.inputs[node.inputs[0] is value]) if node else None
    if node is None or array is None or array.ndim > len(shape):
        return value, None
    if any(
        size not in (1, fits) for size, fits in zip(array.shape[::-1], shape[::-1], strict=False)
    ):
        return value, None
    return node.outputs[0], np.broadcast_to(array, shape)


def _emit(node: ir.Node, x: ir.Value, axes: Axes, epsilon: float, output_scale: float) -> None:
    assert x.shape is not None
    rank = len(x.shape)
    shape = [size if i in axes and isinstance(size, int) else 1 for i, size in enumerate(x.shape)]
    sizes = [shape[axis] for axis in axes]
    end, weight = _affine(node.outputs[0], "Mul", shape)
    end, bias = _affine(end, "Add", shape)
    scale = (np.ones(sizes) if weight is None else weight.reshape(sizes)) * output_scale
    shift = [] if bias is None else [bias.reshape(sizes)]

    emit, order = Emitter(node), [*(i for i in range(rank) if i not in axes), *axes]
    transposed = order != list(range(rank))
    y = emit("Transpose", x, perm=order) if transposed else x
    y = emit("LayerNormalization", y, scale, *shift, axis=-len(axes), epsilon=epsilon)
    replace(end, emit("Transpose", y, perm=np.argsort(order).tolist()) if transposed else y)
