"""Layout rules for convolutions, pools and resizes, which need NCHW feature maps.

In a channels-last region, each gets its own pair of rank-4 Transposes, directly before and after
it. Targets compute in a channels-last or blocked layout, and eliminate the pair only when it
matches exactly that pattern.
"""

from dataclasses import replace

import onnx_ir as ir

from hvexport.graph.edit import attribute, operands, producer, sole_consumer
from hvexport.graph.layers import Layer
from hvexport.graph.ops import BROADCASTING, UNARY
from hvexport.graph.shapes import known_dims
from hvexport.rewrites.layout.storage import Storage
from hvexport.rewrites.layout.view import View

_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_SPATIAL = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize")


def on_feature_map(storage: Storage, node: ir.Node) -> bool:
    view, output = storage.view(node.inputs[0]), node.outputs[0]
    if node not in storage.token_region or len(view.dims) != 4 or len(node.outputs) > 1:
        return False
    if view.is_dense:
        source = storage.dense(view)
    else:
        source = storage.transpose(storage.dense(view.transpose(_TO_NHWC)), _TO_NCHW)
    others = [value and storage.dense(storage.view(value)) for value in node.inputs[1:]]
    result = storage.again(node, [source, *others], known_dims(output))
    if _only_feeds_spatial_ops(output) or 1 in known_dims(output)[1:2]:
        storage.views[output] = View.of(result)
    else:
        tokens = View.of(storage.transpose(result, _TO_NHWC))
        rows = storage.reshape(tokens.base, storage.matrix(tokens.along(0, 1, 2), tokens.dims[3]))
        storage.views[output] = replace(tokens, base=rows).transpose(_TO_NCHW)
    return True


def _only_feeds_spatial_ops(value: ir.Value) -> bool:
    seen, pending = set(), list(value.consumers())
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        over_feature_map = node.op_type == "LayerNormalization" and attribute(node, "axis") in (
            1,
            -3,
        )
        if node.op_type in UNARY | BROADCASTING or over_feature_map or _is_in_group_norm(node):
            pending += node.outputs[0].consumers()
        elif node.op_type not in _SPATIAL or ((layer := Layer.at(node)) and layer.can_be_matmul):
            return False
    return True


def _is_in_group_norm(node: ir.Node) -> bool:
    """A GroupNorm is a Reshape, an InstanceNormalization and a Reshape, which need NCHW."""
    if node.op_type != "Reshape":
        return node.op_type == "InstanceNormalization"
    source = operands(node)[0]
    while (before := producer(source, *UNARY)) is not None:
        source = operands(before)[0]
    norm = "InstanceNormalization"
    return bool(producer(source, norm) or sole_consumer(node.outputs[0], norm))


RULES = dict.fromkeys(_SPATIAL, on_feature_map)
