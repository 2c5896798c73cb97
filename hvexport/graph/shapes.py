"""Shape inference in which the batch size is the only symbolic dimension.

`dims` represents a dynamic batch as the large prime `BATCH`. No real size has that factor, so
rewrites can do ordinary integer arithmetic on shapes and still tell where the batch axis went.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np
import onnx
import onnx_ir as ir

from hvexport.graph.edit import Emitter, constant, operands
from hvexport.graph.evaluate import Evaluator

BATCH = 100_000_007
_TYPICAL_SIZE = "typical size"
_PROBE_BATCHES = (2, 3)
_LARGEST_SHAPE_OPERAND = 64
_SIZED_BY_CONTENTS = {
    *("Compress", "ConstantOfShape", "If", "Loop", "NonMaxSuppression", "NonZero", "Range"),
    "Unique",
}
_SIZED_BY_OPERANDS = {"Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"}

Dims = tuple[int, ...]


def dims(value: ir.Value | None) -> Dims | None:
    """The sizes of `value`, or None where they depend on more than the batch size."""
    if value is None:
        return None
    if value.shape is None and (node := value.producer()) is not None:
        _infer(node)
    if value.shape is None:
        return None
    sizes = tuple(dim if isinstance(dim, int) else _evaluated(dim.value) for dim in value.shape)
    return sizes if prod(sizes) % BATCH**2 else None


def known_dims(value: ir.Value | None) -> Dims:
    sizes = dims(value)
    assert sizes is not None
    return sizes


def one_sample(sizes: Sequence[int]) -> Dims:
    """`sizes` with a dynamic batch set to 1."""
    return tuple(size if size % BATCH else size // BATCH for size in sizes)


def sample_size(value: ir.Value) -> int | None:
    """The number of elements for one sample. Where that varies, any typical number that was set."""
    sizes = dims(value)
    return value.meta.get(_TYPICAL_SIZE) if sizes is None else prod(one_sample(sizes))


def set_typical_size(value: ir.Value, size: int) -> None:
    value.meta[_TYPICAL_SIZE] = size


def shaped(value: ir.Value, sizes: Sequence[int], like: ir.Value) -> ir.Value:
    """Declares the shape of a new value, and gives it the element type of `like`."""
    value.shape, value.type = _shape(sizes), like.type
    return value


def reshape(emit: Emitter, value: ir.Value, sizes: Sequence[int]) -> ir.Value:
    """Reshapes `value`, bypassing earlier Reshapes so that at most one follows the source."""
    while dims(value) != tuple(sizes):
        node = value.producer()
        if node is None or node.op_type != "Reshape":
            target = np.array([size if size % BATCH else -1 for size in sizes], np.int64)
            return shaped(emit("Reshape", value, target), sizes, value)
        value = operands(node)[0]
    return value


def infer_shapes(model: ir.Model) -> None:
    """Infers missing shapes and types, and runs the graph where ONNX's inference cannot tell."""
    unknown: list[ir.Value] = []
    for node in model.graph:
        if any(value.type is None or dims(value) is None for value in node.outputs):
            _infer(node)
            unknown += [value for value in node.outputs if value.uses() and dims(value) is None]
    if unknown and all(dims(value) is not None for value in model.graph.inputs):
        _probe(model, [v for v in unknown if not isinstance(v.type, ir.SequenceType)])


@cache
def _evaluated(symbol: str | None) -> int:
    """The size that `symbol` stands for, or 0 if it is not a multiple of the batch size."""
    if symbol is None or "batch" not in symbol:
        return 0
    size = ir.SymbolicDim(symbol).evaluate({"batch": BATCH})
    return size if isinstance(size, int) and size % BATCH == 0 else 0


def _shape(sizes: Sequence[int | str | None]) -> ir.Shape:
    def dim(size: int | str | None) -> int | str | None:
        if not isinstance(size, int) or size == 0 or size % BATCH:
            return size
        return "batch" if size == BATCH else f"{size // BATCH}*batch"

    return ir.Shape([dim(size) for size in sizes])


def _infer(node: ir.Node) -> None:
    assert node.graph is not None
    if any(attr.type == ir.AttributeType.GRAPH for attr in node.attributes.values()):
        return
    types, data, batched = {}, {}, False
    for value in operands(node):
        sizes = dims(value)
        if value.type is None:
            return
        types[value.name or ""] = proto = ir.serde.serialize_type(value.type)
        if (shape := value.shape if sizes is None else ir.Shape(sizes)) is not None:
            ir.serde.serialize_shape_into(proto, shape)
        batched |= sizes is not None and prod(sizes) % BATCH == 0
        if sizes is not None and prod(sizes) <= _LARGEST_SHAPE_OPERAND:
            array = constant(value)
            if array is not None:
                data[value.name or ""] = onnx.numpy_helper.from_array(array)
    try:
        version = node.graph.opset_imports[node.domain]
        schema = onnx.defs.get_schema(node.op_type, version, node.domain)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
    except onnx.defs.SchemaError, onnx.shape_inference.InferenceError:
        return
    for value in node.outputs:
        if (result := found.get(value.name or "")) is None:
            continue
        value.type = ir.serde.deserialize_type_proto_for_type(result) or value.type
        if (shape := ir.serde.deserialize_type_proto_for_shape(result)) is None:
            continue
        inferred = [dim if isinstance(dim, int) else dim.value for dim in shape]
        # A size such as batch - 1 or batch / 2 would otherwise be mistaken for a static one.
        if batched and any(isinstance(n, int) and n > BATCH // 8 and n % BATCH for n in inferred):
            inferred = [None] * len(inferred)
        if value.shape is None or (shape.is_static() and None not in inferred):
            value.shape = _shape(inferred)


def _probe(model: ir.Model, values: list[ir.Value]) -> None:
    """Finds shapes by running the graph at two batch sizes. Data-dependent sizes stay unknown."""
    unknowable = _sized_by_data(model.graph)
    values = [value for value in values if value not in unknowable]
    if not values:
        return
    run = Evaluator(model, values, shapes_only=True)
    small, large = (
        run(
            {
                value.name or "": np.ones(
                    [n if n % BATCH else n // BATCH * batch for n in known_dims(value)],
                    (value.dtype or ir.DataType.FLOAT).numpy(),
                )
                for value in model.graph.inputs
            }
        )
        for batch in _PROBE_BATCHES
    )
    for value, first, second in zip(values, small, large, strict=True):
        if len(first) == len(second):
            value.shape = _shape(
                list(map(_batch_multiple, first.tolist(), second.tolist(), strict=True))
            )
    for node in model.graph:
        if any(value.type is None for value in node.outputs):
            _infer(node)


def _batch_multiple(first: int, second: int) -> int | None:
    if first == second:
        return first
    step = second - first
    return step * BATCH if [first, second] == [step * n for n in _PROBE_BATCHES] else None


def _sized_by_data(graph: ir.Graph) -> set[ir.Value]:
    """The values whose shape may depend on the contents of an input, not just on its shape."""
    from_contents: set[ir.Value] = set(graph.inputs)
    found: set[ir.Value] = set()
    for node in graph:
        inputs = operands(node)
        if node.op_type not in ("Shape", "Size") and not from_contents.isdisjoint(inputs):
            from_contents.update(node.outputs)
        sizing = inputs if node.op_type in _SIZED_BY_CONTENTS else inputs[1:]
        resizes = node.op_type in _SIZED_BY_CONTENTS | _SIZED_BY_OPERANDS
        if not found.isdisjoint(inputs) or (resizes and not from_contents.isdisjoint(sizing)):
            found.update(node.outputs)
    return found
