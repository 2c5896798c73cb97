"""Sums a norm over a whole feature map in two stages, for when one long sum is too inaccurate.

    LayerNormalization(x)        (x - mean) / sqrt(variance + epsilon), from partial means

The runtimes add such a norm's values one by one in FP32. In a flat region of an image they all
round the same way, and the error grows with the region. This form is slower, so it is used only if
needed. It leaves alone a short norm, and an instance norm of unknown length.
"""

from math import isqrt, prod

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.shapes import dims, reshape

_LONGEST_SINGLE_SUM = 1 << 14


def _long_norms(model: ir.Model) -> list[ir.Node]:
    found = []
    for node in nodes(model.graph, "LayerNormalization", "InstanceNormalization"):
        x, sizes = operands(node)[0], dims(node.inputs[0])
        if x.shape is None or x.dtype != ir.DataType.FLOAT or len(node.outputs) > 1:
            continue
        first = _first_axis(node)
        if prod(sizes[first:]) > _LONGEST_SINGLE_SUM if sizes else len(x.shape) - first > 1:
            found.append(node)
    return found


def stage_long_norms(model: ir.Model) -> int:
    for node in (found := _long_norms(model)):
        emit, (x, *terms), first = Emitter(node), operands(node), _first_axis(node)
        rank, sizes = len(x.shape or ()), dims(x)
        axes = list(range(first, rank))
        if sizes:
            length = prod(sizes[first:])
            inner = next(n for n in range(isqrt(length), 0, -1) if length % n == 0)
            x, axes = reshape(emit, x, [prod(sizes[:first]), inner, length // inner]), [1, 2]
        centred = emit("Add", x, _negated_mean(emit, x, axes))
        squares = _negated_mean(emit, emit("Mul", centred, centred), axes)
        deviation = emit("Sqrt", emit("Sub", attribute(node, "epsilon", 1e-5), squares))
        y = emit("Mul", centred, emit("Reciprocal", deviation))
        y = reshape(emit, y, sizes) if sizes else y
        if node.op_type == "InstanceNormalization":
            terms = [emit("Reshape", term, [-1, *[1] * (rank - 2)]) for term in terms]
        for op_type, term in zip(("Mul", "Add"), terms, strict=False):
            if (array := constant(term)) is None or (array != (op_type == "Mul")).any():
                y = emit(op_type, y, term)
        replace(node.outputs[0], y)
    return len(found)


def _first_axis(node: ir.Node) -> int:
    if node.op_type == "InstanceNormalization":
        return 2
    return int(attribute(node, "axis", -1)) % len(operands(node)[0].shape or ())


def _negated_mean(emit: Emitter, x: ir.Value, axes: list[int]) -> ir.Value:
    """The Neg keeps a runtime from merging the two means again."""
    return emit("ReduceMean", emit("Neg", emit("ReduceMean", x, axes[-1:])), axes[:-1])
