"""Makes the batch dynamic where the model's code fixed it, as `int(windows.shape[0] / 49)` does.

Two traces at different batch sizes differ only in the constants that came from the batch size.
Each such constant is replaced by the linear function of the batch size that fits its two values.
"""

import numpy as np
import onnx_ir as ir

from hvexport.capture.locations import location_of
from hvexport.graph.edit import Emitter, constant, operands
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Array

BATCHES = (2, 3)  # not 1, which is a special case for broadcasting and squeezing


def make_batch_dynamic(small: ir.Model, large: ir.Model) -> None:
    """Makes the batch of `small` dynamic."""
    graph = small.graph
    pairs = list(zip(graph, large.graph, strict=False))
    for node, twin in pairs:
        if (node.op_type, len(node.inputs)) != (twin.op_type, len(twin.inputs)):
            raise _refusal(node, "it runs other operators at another batch size")
    if len(graph) != len(large.graph):
        raise _refusal(pairs[-1][0], "it runs other operators at another batch size")

    first = graph.inputs[0]
    for node, twin in pairs:
        for index, (value, other) in enumerate(zip(node.inputs, twin.inputs, strict=True)):
            low, high = constant(value), constant(other)
            if low is not None and high is not None and not _equal(low, high):
                node.replace_input_with(index, _linear_in_batch(node, index, low, high, first))
        for value, other in zip(node.outputs, twin.outputs, strict=False):
            value.shape = _shape(value.shape, other.shape)
    for value, other in zip(graph.inputs, large.graph.inputs, strict=True):
        value.shape = _shape(value.shape, other.shape)


def _equal(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=a.dtype.kind == "f")


def _linear_in_batch(
    node: ir.Node, index: int, low: Array, high: Array, first: ir.Value
) -> ir.Value:
    if low.shape != high.shape or low.dtype.kind not in "if":
        raise _refusal(node, "it builds a constant that only fits one batch size")
    emit, slope = Emitter(node), high - low
    if (node.op_type, index) == ("Reshape", 1) and np.count_nonzero(slope) == 1 and low.min() >= 0:
        return emit.const(np.where(slope != 0, -1, low))
    batch = emit(
        "CastLike", emit("Squeeze", emit("Shape", first, end=1), [0]), operands(node)[index]
    )
    return emit("Add", emit("Mul", batch, slope), low - BATCHES[0] * slope)


def _shape(small: ir.Shape | None, large: ir.Shape | None) -> ir.Shape | None:
    if small is None or large is None or len(small) != len(large):
        return None
    dims: list[int | str | None] = []
    for low, high in zip(small, large, strict=True):
        if not isinstance(low, int) or not isinstance(high, int):
            dims.append(str(low) if str(low).startswith(("height", "width")) else None)
        elif low == high:
            dims.append(low)
        elif low == BATCHES[0] * (high - low):
            dims.append("batch" if high - low == 1 else f"{high - low}*batch")
        else:
            dims.append(None)
    return ir.Shape(dims)


def _refusal(node: ir.Node, cause: str) -> InputError:
    return InputError(
        f"the batch size cannot be dynamic: in {location_of(node)} {cause}. Give --batch a number"
    )
