"""Layout rules for MatMul and Conv: the reduction axis must be innermost, the rest in any order."""

from dataclasses import replace

import onnx_ir as ir

from hvexport.graph.edit import constant, operand
from hvexport.graph.layers import Layer, is_layer
from hvexport.graph.shapes import known_dims, shaped
from hvexport.rewrites.layout.axis_ops import Frame
from hvexport.rewrites.layout.feature_maps import on_feature_map
from hvexport.rewrites.layout.storage import Storage, runs
from hvexport.rewrites.layout.view import Digit, Layout, View, home_order, rehomed, size_of
from hvexport.runtime.tensor_spec import Array


def _matmul(storage: Storage, node: ir.Node) -> bool:
    left, right = (storage.view(value) for value in node.inputs)
    rank = len(known_dims(node.outputs[0]))
    if min(len(left.dims), len(right.dims)) < 2:
        return False
    if (matrix := _matrix(node.inputs[0])) is not None and constant(right.base) is None:
        if _resample(storage, node, right, rank - 2, matrix):
            return True
    elif (matrix := _matrix(node.inputs[1])) is not None:
        if is_layer(node) or not _resample(storage, node, left, rank - 1, matrix.T):
            _linear(storage, node, left)
        return True
    return _batched(storage, node, left, right)


def _matrix(value: ir.Value | None) -> Array | None:
    array = constant(value)
    return array if array is not None and array.ndim == 2 else None


def _resample(storage: Storage, node: ir.Node, view: View, axis: int, matrix: Array) -> bool:
    """Applies a constant matrix along an axis that is not innermost, without moving data."""
    frame, output = Frame.of(view, [axis]), node.outputs[0]
    place = next(index for index, digit in enumerate(frame.layout) if digit.axis == axis)
    outer, inner = size_of(frame.layout[:place]), size_of(frame.layout[place + 1 :])
    if inner == 1:
        return False
    source = storage.arrange(view, frame.layout, [outer, view.dims[axis], inner])
    result = storage.again(node, [matrix, source], [outer, len(matrix), inner])
    storage.define(output, result, frame.resized(known_dims(output)).layout)
    return True


def _linear(storage: Storage, node: ir.Node, view: View) -> None:
    axis, output = len(view.dims) - 1, node.outputs[0]
    rows, summed = view.around(axis)
    weight = node.inputs[1]
    width = known_dims(output)[-1]
    if summed != view.along(axis):  # reordering the weight's rows is free
        on_rows = [replace(digit, axis=0) for digit in summed]
        stored = storage.view(weight)
        weight = storage.arrange(stored, on_rows + stored.along(1), stored.dims)
    source = storage.arrange(view, rows + summed, storage.matrix(rows, size_of(summed)))
    result = storage.again(node, [source, weight], storage.matrix(rows, width))
    storage.tokens.add(result)
    storage.define(output, result, rehomed([*rows, Digit(axis, 1, width, 1, 0)]))


def _conv(storage: Storage, node: ir.Node) -> bool:
    """A convolution whose patches tile the feature map is a MatMul on channels-last data."""
    view, layer = storage.view(node.inputs[0]), Layer.at(node)
    if node not in storage.token_region or layer is None or not layer.can_be_matmul:
        return on_feature_map(storage, node)
    weight, (batch, channels, height, width) = layer.weight, view.dims
    tall, wide = weight.shape[2:]
    patches = storage.reshaped(view, [batch, channels, height // tall, tall, width // wide, wide])
    patches = patches.transpose([0, 2, 4, 3, 5, 1])
    rows, summed = patches.around(3, 4, 5)[0], patches.along(3, 4, 5)
    source = storage.arrange(patches, rows + summed, storage.matrix(rows, size_of(summed)))
    sizes, output = storage.matrix(rows, len(weight)), node.outputs[0]
    matrix = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
    result = shaped(storage.emit("MatMul", source, matrix), sizes, output)
    if (bias := operand(node, 2)) is not None:
        result = shaped(
            storage.emit("Add", result, storage.dense(storage.view(bias))), sizes, output
        )
    rows = [replace(digit, axis=(0, 2, 3)[digit.axis]) for digit in rows]
    storage.tokens.add(result)
    storage.define(output, result, rehomed([*rows, Digit(1, 1, len(weight), 1, 0)]))
    return True


def _batched(storage: Storage, node: ir.Node, left: View, right: View) -> bool:
    output = node.outputs[0]
    sizes = known_dims(output)
    row, column = len(sizes) - 2, len(sizes) - 1
    left, right = (
        storage.reshaped(view, (1,) * (len(sizes) - len(view.dims)) + view.dims)
        for view in (left, right)
    )
    full = [view for view in (left, right) if view.dims[:row] == sizes[:row]]
    guide = (full or [View.of(output)])[0]
    batch = [digit for digit in guide.layout if digit.axis < row]
    rows, summed = ([d for d in left.layout if d.axis == axis] for axis in (row, column))
    columns = [digit for digit in right.layout if digit.axis == column]
    if len(full) == 2:
        shape = [(size, (True, True)) for size in _batch_shape(left, batch, rows, summed)]
    else:
        shape = runs(batch, [(left.dims[d.axis] > 1, right.dims[d.axis] > 1) for d in batch])
    if len(shape) + 2 > storage.style.max_rank:
        return False
    inputs = []
    matrices = [(rows, summed), ([replace(digit, axis=row) for digit in summed], columns)]
    for side, (view, (down, across)) in enumerate(zip((left, right), matrices, strict=True)):
        digits = [digit for digit in batch if view.dims[digit.axis] > 1]
        lead = [size if kind and kind[side] else 1 for size, kind in shape]
        inputs.append(_operand(storage, view, digits, lead, down, across))
    result = storage.again(node, inputs, [*(size for size, _ in shape), *sizes[row:]])
    # Columns that were innermost were channels, so they can merge with the heads again.
    storage.define(output, result, batch + rows + _as_channel(batch + rows, columns))
    return True


def _batch_shape(left: View, batch: Layout, rows: Layout, summed: Layout) -> list[int]:
    """The batch dimensions as (windows, heads), the shape in which targets recognise attention."""
    stored = known_dims(left.base)
    if left.layout == batch + rows + summed and stored[2:] == (size_of(rows), size_of(summed)):
        return list(stored[:2])
    token = min((digit.stride for digit in rows), default=0)
    heads = size_of(digit for digit in batch if digit.stride < token)
    return [size_of(batch) // heads, heads]


def _as_channel(others: Layout, columns: Layout) -> Layout:
    """`columns`, made innermost in the home layout of `others`, digits of another tensor."""
    lowest = min((digit.home for digit in others), default=0)
    if all(digit.home < lowest for digit in columns):
        return columns
    return [replace(d, home=home_order(columns)[::-1].index(d) - len(columns)) for d in columns]


def _operand(
    storage: Storage, view: View, batch: Layout, lead: list[int], down: Layout, across: Layout
) -> ir.Value:
    """Materializes one operand of a batched MatMul.

    Keys are laid out like queries, and then transposed by a Transpose that targets can fuse.
    """
    swapped = bool(down and across) and view.layout[-1].axis == down[0].axis
    if swapped and constant(view.base) is None:
        source = _operand(storage, view, batch, lead, across, down)
        return storage.transpose(source, [*range(len(lead)), len(lead) + 1, len(lead)])
    rows, width = size_of(down), size_of(across)
    order = [digit.axis for digit in view.layout]
    heads_inside = bool(batch and down) and order[-len(across) - 1 :][:1] == [batch[-1].axis]
    if len(lead) == 2 and heads_inside:
        if storage.style.rows_outermost:
            source = storage.arrange(view, down + batch + across, [rows, *lead, width])
            return storage.transpose(source, [1, 2, 0, 3])
        # Windows first and heads second: exactly the Transpose that targets fuse into attention.
        for cut in range(len(batch)):
            if size_of(batch[cut:]) == lead[1]:
                layout = batch[:cut] + down + batch[cut:] + across
                source = storage.arrange(view, layout, [lead[0], rows, lead[1], width])
                return storage.transpose(source, [0, 2, 1, 3])
    return storage.arrange(view, batch + down + across, [*lead, rows, width])


RULES = {"MatMul": _matmul, "Conv": _conv}
