"""Constant folding and clean-up, by onnxsim. Position biases and masks become constants here."""

from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir
import onnxsim
from onnx_ir.passes import common

from hvexport.graph.edit import constant, fresh_name, module_of, operands
from hvexport.graph.layers import name_layers
from hvexport.graph.shapes import dims
from hvexport.rewrites.selections import drop_constant_wheres
from hvexport.runtime.tensor_spec import Array

_LARGE_CONSTANT = 1 << 20
_SKIPPED = [
    # These write operators that are not standard, or not in our opset.
    *("fuse_attention", "fuse_gqa", "fuse_rms_norm", "fuse_rope"),
    # This one would undo padding that was made explicit.
    "fuse_pad_into_pool",
    # These hide layers from our own rewrites, which make the same fusions across more operators.
    *("fuse_qkv", "fuse_matmul_into_conv", "fuse_reduce_sum_into_conv"),
    *("fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"),
]


def simplify(model: ir.Model) -> int:
    name_layers(model.graph)
    before = model.graph
    proto, _ = onnxsim.simplify(ir.to_proto(model), skipped_optimizers=_SKIPPED, certify=False)
    model.graph = _detached(proto)
    _restore(before, model.graph)
    drop_constant_wheres(model)
    return max(len(before) - len(model.graph), 1)


def tidy(model: ir.Model) -> int:
    """Deduplicates constants and nodes, and removes unused ones."""
    before = len(model.graph)
    common.RemoveUnusedNodesPass()(model)
    outputs = (value for graph in model.graphs() for value in graph.outputs)
    if not any(value.is_initializer() for value in outputs):  # the pass warns about such outputs
        common.DeduplicateInitializersPass(size_limit=_LARGE_CONSTANT)(model)
        _share_large_constants(model.graph)
    common.CommonSubexpressionEliminationPass()(model)
    return before - len(model.graph)


def _share_large_constants(graph: ir.Graph) -> None:
    """The pass would hold a copy of each. Here, only those that start alike are compared."""
    firsts: dict[Hashable, tuple[ir.Value, Array]] = {}
    for name, value in list(graph.initializers.items()):
        if (array := constant(value)) is None or array.size <= _LARGE_CONSTANT:
            continue
        key = (array.dtype, array.shape, array.flat[:256].tobytes())
        first, known = firsts.setdefault(key, (value, array))
        if first is not value and np.array_equal(known, array):
            value.replace_all_uses_with(first)
            graph.initializers.pop(name)


def _detached(proto: onnx.ModelProto) -> ir.Graph:
    """Deserializes the graph so that nothing in it refers to `proto`.

    A reference to any part of a proto keeps all of it alive, and each read of a weight stored in a
    proto makes a copy.
    """
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    for tensor in proto.graph.initializer:
        tensor.ClearField("raw_data")
    graph = ir.serde.deserialize_model(onnx.load_from_string(proto.SerializeToString())).graph
    for name, value in graph.initializers.items():
        value.const_value = ir.tensor(arrays[name], name=name)
    return graph


def _restore(before: ir.Graph, after: ir.Graph) -> None:
    """Restores what onnxsim drops: each node's origin, and shapes in terms of the batch size."""
    values = {value.name: value for node in before for value in node.outputs}
    nodes = {node.name: node for node in before}
    for node in after:
        old_producer = next(
            (values[v.name].producer() for v in node.outputs if v.name in values), None
        )
        origin = nodes.get(node.name) or old_producer
        if origin is None:
            origin = next(filter(None, (value.producer() for value in operands(node))), node)
        if node.name not in nodes:
            node.name = fresh_name(after, f"{module_of(origin)}/{node.op_type}")
        node.metadata_props.update(origin.metadata_props)
        for value in node.outputs:
            if dims(value) is None:
                value.shape = values[value.name].shape if value.name in values else None
    for old, new in zip(before.outputs, after.outputs, strict=True):
        new.shape = old.shape
