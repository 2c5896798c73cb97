"""Computes a norm over a whole feature map in two stages: each row, and then all rows.

TensorRT takes five kernels for such a norm, since each of its two sums first clears a buffer. Here
it takes three: one for each row's mean and mean square, one to combine them, and one to normalize.

The statistics are in FP32, as they are inside a LayerNormalization. So the lowering only marks the
norms, and they are expanded after the conversion to FP16. An FP32 norm is left alone, because a
variance from the mean square is accurate only to the precision of FP16 data.
"""

from math import isqrt, prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, operands, replace
from hvexport.graph.shapes import dims, known_dims, reshape
from hvexport.quantize.half import FLOAT, HALF

_MARK = "hvexport.two_stages"
_LONGEST_SINGLE_STAGE = 8192


def mark_long_norms(model: ir.Model) -> int:
    norms = [node for node in nodes(model.graph, "LayerNormalization") if _row_length(node)]
    for node in norms:
        node.metadata_props[_MARK] = "1"
    return len(norms)


def expand_marked_norms(model: ir.Model) -> int:
    norms = [n for n in nodes(model.graph, "LayerNormalization") if n.metadata_props.pop(_MARK, "")]
    norms = [node for node in norms if operands(node)[0].dtype == HALF and _row_length(node)]
    for node in norms:
        _expand(node)
    return len(norms)


def _row_length(norm: ir.Node) -> int | None:
    """None for a norm that is short, or that cannot be divided into rows."""
    sizes = dims(norm.inputs[0])
    count = prod((sizes or ())[attribute(norm, "axis", -1) :])
    if sizes is None or count <= _LONGEST_SINGLE_STAGE or len(norm.outputs) > 1:
        return None
    if 32 <= sizes[-1] <= 1024 and count // sizes[-1] <= 4096:
        return sizes[-1]
    return next((n for n in range(isqrt(count), 31, -1) if count % n == 0), None)


def _expand(norm: ir.Node) -> None:
    emit, (source, *affine), length = Emitter(norm), operands(norm), _row_length(norm)
    assert length is not None
    sizes, axis = known_dims(source), attribute(norm, "axis", -1)
    rows = reshape(emit, source, [prod(sizes[:axis]), prod(sizes[axis:]) // length, length])
    rows = emit("Cast", rows, to=int(FLOAT))

    by_row = [emit("ReduceMean", value, [2]) for value in (rows, emit("Mul", rows, rows))]
    moments = emit("ReduceMean", emit("Concat", *by_row, axis=2), [1])
    mean, mean_square = emit.node("Split", [moments, [1, 1]], 2, axis=2).outputs
    variance = emit("Relu", emit("Sub", mean_square, emit("Mul", mean, mean)))
    deviation = emit("Sqrt", emit("Add", variance, np.float32(attribute(norm, "epsilon", 1e-5))))
    result = emit("Cast", emit("Div", emit("Sub", rows, mean), deviation), to=int(HALF))
    result = reshape(emit, result, sizes)
    for op_type, operand in zip(("Mul", "Add"), affine, strict=False):
        result = emit(op_type, result, operand)
    replace(norm.outputs[0], result)
