"""Layout rules for norms, softmax and reductions, which accept their elements in any order."""

from itertools import takewhile

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import attribute, constant, operand, operands
from hvexport.graph.shapes import known_dims, shaped
from hvexport.rewrites.layout.storage import Storage, runs
from hvexport.rewrites.layout.view import View, rehomed, size_of


def _layer_norm(storage: Storage, node: ir.Node) -> bool:
    view = storage.view(node.inputs[0])
    rank = len(view.dims)
    first = attribute(node, "axis", -1) % rank
    outer, inner = view.around(*range(first, rank))
    affine = [constant(value) for value in operands(node)[1:]]
    if len(node.outputs) > 1 or not inner or any(array is None for array in affine):
        return False
    if len({digit.axis for digit in inner}) == 1:
        sizes, axis = storage.matrix(outer, size_of(inner)), -1
    elif view.is_dense and known_dims(view.base) == view.dims:
        sizes, axis = list(view.dims), first - rank
    else:
        width = size_of(takewhile(lambda digit: digit.axis == inner[-1].axis, inner[::-1]))
        sizes, axis = [size_of(outer), size_of(inner) // width, width], -2
    inputs = [storage.arrange(view, outer + inner, sizes)]
    for array in affine:
        assert array is not None
        full = np.broadcast_to(array, (1,) * first + view.dims[first:])
        inputs.append(storage.arrange(View.of(storage.emit.const(full)), inner, sizes[axis:]))
    result = storage.again(node, inputs, sizes, axis=axis)
    storage.define(node.outputs[0], result, outer + inner)
    return True


def _softmax(storage: Storage, node: ir.Node) -> bool:
    view = storage.view(node.inputs[0])
    outer, inner = view.around(attribute(node, "axis", -1) % len(view.dims))
    sizes = known_dims(view.base)
    if outer + inner != view.layout or sizes[-1:] != (size_of(inner),):
        sizes = (size_of(outer), size_of(inner))
    result = storage.again(node, [storage.arrange(view, outer + inner, sizes)], sizes, axis=-1)
    storage.define(node.outputs[0], result, outer + inner)
    return True


def _reduce(storage: Storage, node: ir.Node) -> bool:
    view, output = storage.view(node.inputs[0]), node.outputs[0]
    rank, pools = len(view.dims), node.op_type == "GlobalAveragePool"
    listed = np.arange(2, rank) if pools else constant(operand(node, 1))
    if listed is None or storage.emit.graph.opset_imports[""] < 18 or (pools and view.is_dense):
        return False
    axes = {int(axis) % rank for axis in listed}
    shape = runs(view.layout, [d.axis in axes for d in view.layout], known_dims(view.base))
    reduced = [index for index, (_, gone) in enumerate(shape) if gone]
    if not reduced or len(shape) > storage.style.max_rank:
        return False
    source = storage.reshape(view.base, [size for size, _ in shape])
    result = storage.emit("ReduceMean" if pools else node.op_type, source, np.array(reduced))
    shaped(result, [1 if gone else size for size, gone in shape], output)
    kept = View.stored(
        result,
        [1 if axis in axes else size for axis, size in enumerate(view.dims)],
        rehomed([digit for digit in view.layout if digit.axis not in axes]),
    )
    storage.views[output] = storage.reshaped(kept, known_dims(output))
    return True


RULES = {
    "LayerNormalization": _layer_norm,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "GlobalAveragePool": _reduce,
    **{f"Reduce{kind}": _reduce for kind in ("Mean", "Sum", "Max", "Min", "L1", "L2", "SumSquare")},
}
