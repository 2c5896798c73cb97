"""Finds attention in a graph: a product whose softmax is the left operand of another product."""

from dataclasses import dataclass

import onnx_ir as ir

from hvexport.graph.edit import nodes, operands, sole_consumer
from hvexport.graph.layers import is_activation_product
from hvexport.graph.shapes import dims

_ON_SCORES = ("Add", "Cast", "Div", "Mul", "Reshape", "Softmax", "Sub", "Where")


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    between: list[ir.Node]
    """The scales and masks, and the softmax."""
    mix: ir.Node

    @property
    def operands(self) -> list[ir.Value]:
        """The queries, the transposed keys and the values."""
        return [*operands(self.scores), operands(self.mix)[1]]

    @property
    def has_known_shapes(self) -> bool:
        values = [*self.operands, self.scores.outputs[0], self.mix.outputs[0]]
        return all(len(dims(value) or ()) >= 2 for value in values)


def attention_from(scores: ir.Node) -> Attention | None:
    """The attention that begins with this MatMul, if nothing else reads its scores."""
    between, value = list[ir.Node](), scores.outputs[0]
    while node := sole_consumer(value, *_ON_SCORES):
        between.append(node)
        value = node.outputs[0]
    mix = sole_consumer(value, "MatMul")
    if mix and mix.inputs[0] is value and any(node.op_type == "Softmax" for node in between):
        return Attention(scores, between, mix)
    return None


def find_attentions(graph: ir.Graph) -> list[Attention]:
    """Those whose queries, keys and values are all activations."""
    found = map(attention_from, filter(is_activation_product, nodes(graph, "MatMul")))
    return [own for own in found if own and is_activation_product(own.mix)]
