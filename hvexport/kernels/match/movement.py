"""Data-movement operators, which only rearrange element ids and so cost nothing at run time."""

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import evaluate_movement, is_data_movement
from hvexport.graph.edit import attribute, constant, operand
from hvexport.kernels.match.builder import Builder, UnsupportedError, is_ids
from hvexport.runtime.tensor_spec import Array

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Dropout")
OPERATORS = (
    *RESHAPES,
    "Expand",
    "Tile",
    "Pad",
    "DepthToSpace",
    "SpaceToDepth",
    "Transpose",
    "Slice",
    "Gather",
    "Split",
    "Concat",
)


def move(
    builder: Builder, node: ir.Node, inputs: list[Array], shape: tuple[int, ...]
) -> list[Array]:
    """`inputs` are the data inputs, and `shape` that of the first output."""
    x = inputs[0]
    if node.op_type in RESHAPES:
        return [x.reshape(shape)]
    if node.op_type == "Expand":
        return [np.broadcast_to(x, shape)]
    if node.op_type == "Tile":
        return [np.tile(x, np.floor_divide(shape, x.shape))]
    if node.op_type == "Pad":
        return [_padded(builder, node, builder.as_ids(x))]
    if node.op_type in ("DepthToSpace", "SpaceToDepth"):
        return [_shuffled(node, x).reshape(shape)]
    if not is_data_movement(node):
        raise UnsupportedError("its indices are computed as the model runs")
    return evaluate_movement(
        node, list(map(builder.as_ids, inputs)) if any(map(is_ids, inputs)) else inputs
    )


def _padded(builder: Builder, node: ir.Node, x: Array) -> Array:
    given = [operand(node, index) for index in (1, 2, 3)]
    amounts, fill, axes = map(constant, given)
    if amounts is None or amounts.min() < 0 or (given[1] and fill is None):
        raise UnsupportedError("its padding is negative, or computed as the model runs")
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = amounts.reshape(2, -1).T
    if (mode := attribute(node, "mode", "constant")) != "constant":
        return np.asarray(np.pad(x, widths, mode))
    value = 0.0 if fill is None else float(fill.item())
    return np.pad(x, widths, constant_values=builder.program.padding_id(value))


def _shuffled(node: ir.Node, x: Array) -> Array:
    (batch, _, height, width), block = x.shape, attribute(node, "blocksize")
    if node.op_type == "SpaceToDepth":
        cut = x.reshape(batch, -1, height // block, block, width // block, block)
        return cut.transpose(0, 3, 5, 1, 2, 4)
    if attribute(node, "mode", "DCR") == "DCR":
        return x.reshape(batch, block, block, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(batch, -1, block, block, height, width).transpose(0, 1, 4, 2, 5, 3)
