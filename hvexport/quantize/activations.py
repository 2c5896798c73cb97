"""Finds the GELUs and SiLUs next to INT8 layers that a cheaper approximation can replace.

    Linear -> Gelu    ->    Linear' -> LeakyRelu -> Add -> HardSwish -> Mul -> Add

An activation is left alone if it is small, or if its input is not simply one layer's output. So is
one that ends a residual branch, where nothing could absorb the approximation's final Mul.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import onnx_ir as ir

from hvexport.graph.data_movement import chain_from, readers
from hvexport.graph.edit import Emitter, replace, sole_consumer
from hvexport.graph.layers import Layer, layers
from hvexport.graph.ops import silu_of
from hvexport.graph.shapes import dims, known_dims, one_sample
from hvexport.quantize.approximations import steps

_MIN_SIZE = 8192


@dataclass(frozen=True)
class Approximation:
    formula: str
    coefficients: tuple[float, ...]
    error: float = 0.0  # squared relative error at the model's output


@dataclass(frozen=True)
class Activation:
    layer: Layer
    kind: str
    input: ir.Value
    last: ir.Node

    @property
    def key(self) -> str:
        return f"{self.layer.key}>{self.kind}"

    @cached_property
    def size(self) -> int:
        return prod(one_sample(known_dims(self.input)))

    def emit_approximation(self, approximation: Approximation) -> list[ir.Value]:
        """Emits the approximation, and returns the output of each of its operators."""
        emit, values = Emitter(self.last), [self.input]
        for op, coefficient in steps(approximation.formula, approximation.coefficients):
            value = values[-1]
            if op == "SiLU":
                value = emit("Mul", value, emit("Sigmoid", value))
            elif op == "LeakyRelu":
                value = emit(op, value, alpha=coefficient)
            else:
                value = emit(op, value) if coefficient is None else emit(op, value, coefficient)
            values.append(value)
        return values[1:]


def find_activations(graph: ir.Graph) -> list[Activation]:
    found = []
    for layer in layers(graph):
        _, value = chain_from(layer.output)
        if not (sizes := dims(value)) or prod(one_sample(sizes)) < _MIN_SIZE:
            continue
        last = sole_consumer(value, "Gelu") or silu_of(value)
        if last and all(node.op_type != "Add" for node in readers(last.outputs[0]) or ()):
            kind = "Gelu" if last.op_type == "Gelu" else "SiLU"
            found.append(Activation(layer, kind, value, last))
    return found


def insert_approximations(
    model: ir.Model, approximations: Mapping[str, Approximation]
) -> list[ir.Node]:
    """Replaces the activations. Returns each one's leading Mul and Add, to fold into its layer."""
    leading: list[ir.Node] = []
    for activation in find_activations(model.graph):
        if activation.key in approximations:
            values = activation.emit_approximation(approximations[activation.key])
            replace(activation.last.outputs[0], values[-1])
            leading += filter(None, (value.producer() for value in values[:2]))
    return leading
