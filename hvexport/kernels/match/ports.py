"""Which values of a graph can be a program's inputs and outputs."""

from math import prod

import onnx_ir as ir

from hvexport.graph.edit import operands, producer
from hvexport.graph.shapes import BATCH, dims, one_sample
from hvexport.kernels.match import movement
from hvexport.kernels.program import ElementType

INPUT_TYPES: dict[ir.DataType | None, ElementType] = {
    ir.DataType.FLOAT: "float",
    ir.DataType.UINT8: "uint8",
}
INDEX_TYPES: dict[ir.DataType | None, ElementType] = {
    ir.DataType.UINT8: "uint8",
    ir.DataType.INT32: "int32",
    ir.DataType.INT64: "int64",
}
MOST_ELEMENTS = 1 << 27


def can_be_input(value: ir.Value) -> bool:
    """Bytes can only be the model's own input, since any others are quantized."""
    is_pixels = value.dtype == ir.DataType.UINT8 and value.is_graph_input()
    return (value.dtype == ir.DataType.FLOAT or is_pixels) and _has_plain_shape(value)


def can_be_output(value: ir.Value) -> bool:
    return (value.dtype == ir.DataType.FLOAT or is_index(value)) and _has_plain_shape(value)


def is_batched(value: ir.Value) -> bool:
    return (dims(value) or (1,))[0] % BATCH == 0


def is_index(value: ir.Value) -> bool:
    """Whether it is an ArgMax's or ArgMin's result, rearranged or cast to another integer."""
    while value.dtype in INDEX_TYPES and (node := producer(value, "Cast", *movement.OPERATORS)):
        if node.op_type == "Concat":
            return all(map(is_index, operands(node)))
        value = operands(node)[0]
    return producer(value, "ArgMax", "ArgMin") is not None


def _has_plain_shape(value: ir.Value) -> bool:
    """Whether its sizes are fixed, but for a batch on the first axis."""
    sizes = dims(value)
    if sizes is None or any(size % BATCH == 0 for size in sizes[1:]):
        return False
    return 0 < prod(one_sample(sizes)) <= MOST_ELEMENTS
