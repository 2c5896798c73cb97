"""Chooses the memory layout of the whole graph.

Reshapes and transposes become views, and every operator that can work on its input as it is
stored does so. Data moves only where an operator needs an axis innermost, once, at low rank:

    tokens -> windows (rank 6) -> Linear -> heads -> attention -> heads back -> Linear -> tokens
    tokens -> Linear -> Transpose -> attention -> Transpose -> Linear

An operator that has no rule here, or whose shapes are unknown, gets its inputs in their original
layout.
"""

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.graph.layers import is_activation_product, layers
from hvexport.graph.shapes import dims, known_dims
from hvexport.rewrites.layout import axis_ops, elementwise, feature_maps, products, reductions
from hvexport.rewrites.layout.storage import LayoutStyle, Storage

__all__ = ["LayoutStyle", "choose_layout"]

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_LINEAR_SHARE = 0.1


def choose_layout(model: ir.Model, style: LayoutStyle | None = None) -> int:
    graph, style = model.graph, style or LayoutStyle()
    storage = Storage(style, _token_region(graph, style))
    absorbed = 0
    for node in list(graph):
        storage.emit = Emitter(node)
        rule = _RULES.get(node.op_type) if node.domain == "" else None
        known = all(dims(value) is not None for value in [*operands(node), *node.outputs])
        if rule and known and rule(storage, node):
            absorbed += rule in (_reshape, _transpose)
        else:
            _keep(storage, node)
    for output in list(graph.outputs):
        if output in storage.views and (last := output.producer()) is not None:
            storage.emit = Emitter(last)
            if (result := storage.dense(storage.views[output])) is not output:
                replace(output, result)
    graph.sort()
    RemoveUnusedNodesPass()(model)
    return absorbed


def _keep(storage: Storage, node: ir.Node) -> None:
    for index, value in enumerate(node.inputs):
        if value in storage.views:
            node.replace_input_with(index, storage.dense(storage.view(value)))


def _token_region(graph: ir.Graph, style: LayoutStyle) -> set[ir.Node]:
    """The nodes that should work on channels-last data."""
    order = list(graph)
    if style.pointwise != "attention":
        return set(order) if style.pointwise == "matmul" else set()
    first = next((node for node in order if is_activation_product(node)), None)
    if first is None or not _favours_tokens(graph):
        return set()
    start, pending = order.index(first), operands(first)
    while pending:  # back to the convolutions that make the queries and keys
        node = pending.pop().producer()
        if node is not None:
            start = min(start, order.index(node))
            inputs = [value for value in operands(node) if constant(value) is None]
            if len(inputs) == 1 and node.op_type not in ("Conv", "MatMul"):
                pending += inputs
    return set(order[start:])


def _favours_tokens(graph: ir.Graph) -> bool:
    """Whether the model gains from channels-last tokens: it has windows, or enough MACs in Linears.

    Global attention between convolutions does not, since NCHW already suits it.
    """
    macs = [(layer.is_conv, layer.macs) for layer in layers(graph)]
    in_linears = sum(count for is_conv, count in macs if not is_conv)
    cuts_windows = any(len(attribute(node, "perm", ())) > 5 for node in nodes(graph, "Transpose"))
    return cuts_windows or in_linears > _LINEAR_SHARE * sum(count for _, count in macs)


def _reshape(storage: Storage, node: ir.Node) -> bool:
    output = node.outputs[0]
    storage.views[output] = storage.reshaped(storage.view(node.inputs[0]), known_dims(output))
    return True


def _transpose(storage: Storage, node: ir.Node) -> bool:
    view = storage.view(node.inputs[0])
    perm = attribute(node, "perm", range(len(view.dims))[::-1])
    storage.views[node.outputs[0]] = view.transpose(perm)
    return True


_RULES: dict[str, Callable[[Storage, ir.Node], bool]] = {
    **dict.fromkeys(_RESHAPES, _reshape),
    "Transpose": _transpose,
    **axis_ops.RULES,
    **elementwise.RULES,
    **feature_maps.RULES,
    **products.RULES,
    **reductions.RULES,
}
