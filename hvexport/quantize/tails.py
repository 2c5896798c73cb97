"""The tail of a model whose outputs come from a selection: an ArgMax, a top-k or an NMS.

A small error before a selection changes the length or the order of everything after it. So the
error is measured at the last float tensors that keep their shape and their order.
"""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from hvexport.graph.edit import operands
from hvexport.graph.layers import is_layer

_FILTERS = {"Compress", "NonMaxSuppression", "NonZero", "TopK", "Unique"}
_SELECTIONS = {*_FILTERS, "ArgMax", "ArgMin", "Hardmax"}


class Tail:
    """`scores` names the outputs that hold class scores, whose order no selection changes."""

    def __init__(self, graph: ir.Graph, scores: Collection[str]) -> None:
        self._graph, self._scores = graph, scores
        self._reads = {node: _reads(node) for node in graph}
        self._selections = {
            node for node in graph if any(own.op_type in _SELECTIONS for own in _within(node))
        }

    def stable_outputs(self, changed: Iterable[ir.Value]) -> list[ir.Value]:
        """The last float tensors that depend on `changed`, but on no selection that it affects.

        A layer after a selection, as in a two-stage detector, is thus measured after that layer.
        """
        affected, selected = set(changed), set[ir.Value]()
        for node, reads in self._reads.items():
            if not selected.isdisjoint(reads):
                selected.update(node.outputs)
            if node.op_type not in ("Shape", "Size") and not affected.isdisjoint(reads):
                affected.update(node.outputs)
                selected.update(node.outputs if node in self._selections else ())
        found, seen, pending = [], set[ir.Value](), list(self._graph.outputs)
        while pending:
            value = pending.pop(0)
            if value in seen or (source := value.producer()) is None:
                continue
            seen.add(value)
            keeps_order = value not in selected or value.name in self._scores
            if value.type != ir.TensorType(ir.DataType.FLOAT) or not keeps_order:
                pending += self._reads[source] if value in affected or value in selected else []
            elif value in affected:
                found.append(value)
        return found


def post_processing(graph: ir.Graph) -> set[ir.Node]:
    """The nodes after the last layers, such as box decoding, if they include a top-k or an NMS."""
    before_layers, found = set[ir.Value](), set[ir.Node]()
    for node in reversed(graph):
        if is_layer(node) or not before_layers.isdisjoint(node.outputs):
            before_layers.update(_reads(node))
        else:
            found.add(node)
    kinds = {own.op_type for node in found for own in _within(node)}
    return found if kinds & _FILTERS else set()


def _within(node: ir.Node) -> list[ir.Node]:
    """The node, and those of its branches or its body."""
    graphs = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    return [node, *(inner for graph in graphs for inner in graph.all_nodes())]


def _reads(node: ir.Node) -> list[ir.Value]:
    return [v for own in _within(node) for v in operands(own) if v.graph is node.graph]
