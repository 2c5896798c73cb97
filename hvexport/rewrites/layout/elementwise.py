"""Layout rules for elementwise operators, which work in any layout that their operands share."""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import attribute, constant, operands, producer
from hvexport.graph.layers import averages_rows
from hvexport.graph.ops import BROADCASTING, UNARY
from hvexport.graph.shapes import BATCH, known_dims, shaped
from hvexport.rewrites.layout.storage import Storage, runs
from hvexport.rewrites.layout.view import View, home_order


def _elementwise(storage: Storage, node: ir.Node) -> bool:
    output = node.outputs[0]
    sizes, values = known_dims(output), operands(node)
    if node.op_type in UNARY and any(prod(known_dims(value)) > 1 for value in values[1:]):
        return False
    views = [_padded(storage, value, len(sizes)) for value in values]
    full = [view for view in views if view.dims == sizes and constant(view.base) is None]
    layout = (storage.leader(full) if full else View.of(output)).layout
    if len(full) == 1 and (product := producer(full[0].base, "MatMul")) and averages_rows(product):
        layout = home_order(layout)  # attention fuses with the transpose that follows it
    # Keep the newest operand's shape, so that no Reshape stops a layer fusing with the next Add.
    like = known_dims(max(full, key=storage.age).base) if full else sizes
    if full and all(view.layout != layout for view in full):
        like = ()
    kinds = [tuple(view.dims[digit.axis] > 1 for view in views) for digit in layout]
    shape = runs(layout, kinds, like if len(like) <= storage.style.max_rank else ())
    if len(shape) > storage.style.max_rank:
        return False
    arranged = {}
    for index, (value, view) in enumerate(zip(values, views, strict=True)):
        own = [size if kind and kind[index] else 1 for size, kind in shape]
        while constant(view.base) is not None and own[:1] == [1] and view not in full:
            own.pop(0)
        digits = [digit for digit in layout if view.dims[digit.axis] > 1]
        arranged[value] = storage.arrange(view, digits, own)
    inputs = [None if value is None else arranged[value] for value in node.inputs]
    result = storage.again(node, inputs, [size for size, _ in shape])
    storage.define(output, result, layout)
    if any(view.base in storage.tokens and view.layout == layout for view in full):
        storage.tokens.add(result)
    return True


def _expand(storage: Storage, node: ir.Node) -> bool:
    output = node.outputs[0]
    sizes = known_dims(output)
    view = _padded(storage, operands(node)[0], len(sizes))
    if view.dims == sizes:
        storage.views[output] = view
        return True
    layout = View.of(output).layout
    shape = runs(layout, [view.dims[digit.axis] > 1 for digit in layout])
    repeats = [1 if kept else size for size, kept in shape]
    if len(sizes) <= storage.style.max_rank or prod(repeats) % BATCH == 0:
        return False
    source = storage.dense(view, [size if kept else 1 for size, kept in shape])
    expanded = storage.again(node, [source, np.array(repeats)], [size for size, _ in shape])
    storage.define(output, expanded, layout)
    return True


def _constant_of_shape(storage: Storage, node: ir.Node) -> bool:
    """Above the highest rank it is made flat, since all its elements are the same."""
    output = node.outputs[0]
    sizes = known_dims(output)
    if len(sizes) <= storage.style.max_rank:
        return False
    count = storage.emit("ReduceProd", storage.dense(storage.view(node.inputs[0])))
    storage.define(output, storage.again(node, [count], [prod(sizes)]), View.of(output).layout)
    return True


def _shape(storage: Storage, node: ir.Node) -> bool:
    """Reads the batch size from the model's input, so that Shape never materializes a view."""
    emit, output = storage.emit, node.outputs[0]
    sizes = known_dims(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]
    result = emit.const(np.array([size if size % BATCH else 0 for size in sizes], np.int64))
    multiples = np.array([0 if size % BATCH else size // BATCH for size in sizes], np.int64)
    if multiples.any():
        source = next(v for v in emit.graph.inputs if v.shape and v.shape[0] == "batch")
        if node.inputs[0] is source:
            return False
        result = emit("Add", emit("Mul", emit("Shape", source, end=1), multiples), result)
    storage.views[output] = View.of(shaped(result, [len(sizes)], output))
    return True


def _padded(storage: Storage, value: ir.Value, rank: int) -> View:
    view = storage.view(value)
    return storage.reshaped(view, (1,) * (rank - len(view.dims)) + view.dims)


RULES = {
    **dict.fromkeys(UNARY | BROADCASTING, _elementwise),
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Shape": _shape,
}
