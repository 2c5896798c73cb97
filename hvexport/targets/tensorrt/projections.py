"""Lowers the Linears that make attention's queries, keys and values.

Fused attention reads its operands in place only if they come straight from a product. With a bias,
TensorRT copies each in a kernel of its own. There are two ways to avoid that:

1. The biases become a row of the weights, which meets a channel of ones added to the input.
2. In INT8 a bias is too large to be a weight. There, the Linears on one input are joined, so that
   one kernel copies all their heads.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_changes

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import chain_into
from hvexport.graph.edit import Emitter, attribute, replace, sole_consumer
from hvexport.graph.layers import Layer
from hvexport.graph.shapes import dims, known_dims, reshape, shaped
from hvexport.quantize.plan import Integers, RoundedLayer
from hvexport.runtime.tensor_spec import Array

_ALIGNMENT = 8  # tensor cores take rows of a multiple of 8 values


@dataclass(frozen=True)
class Projection:
    """A Linear whose channels are reshaped to `heads`, and then only transposed, by `order`."""

    layer: Layer
    heads: ir.Value
    order: list[int]

    @classmethod
    def of(cls, value: ir.Value, head_axis: int) -> Projection | None:
        start, chain = chain_into(value)
        layer, order = Layer.making(start), list(range(len(known_dims(value))))
        if layer is None or layer.is_conv or not sole_consumer(start) or dims(start) is None:
            return None
        while chain and chain[-1].op_type == "Transpose":
            perm = attribute(chain.pop(), "perm", range(len(order))[::-1])
            order = [perm[axis] for axis in order]
        if order[head_axis] != len(order) - 1 or len(layer.weight) % known_dims(value)[head_axis]:
            return None
        if any(node.op_type != "Reshape" for node in chain):
            return None
        return cls(layer, chain[-1].outputs[0] if chain else start, order)

    def padded(self, emit: Emitter, size: int, integers: dict[str, Integers]) -> ir.Value:
        """Emits it again, with zeros that fill each head up to `size` channels."""
        *outer, head = known_dims(self.heads)
        channels = np.arange(len(self.layer.weight)).reshape(-1, head)
        rows = np.pad(channels, ((0, 0), (0, size - head)), constant_values=-1).ravel()
        heads = reshape(emit, _stacked(emit, [self.layer], rows, integers), [*outer, size])
        sizes = [known_dims(heads)[axis] for axis in self.order]
        return shaped(emit("Transpose", heads, perm=self.order), sizes, heads)


def fold_biases(projections: Iterable[Projection], integers: dict[str, Integers]) -> int:
    siblings: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in (own.layer for own in projections if own.layer.key not in integers):
        siblings[layer.input].append(layer)
    groups = [group for group in siblings.values() if any(layer.bias.any() for layer in group)]
    for group in groups:
        emit, added = Emitter(group[0].node), _ALIGNMENT - group[0].weight.shape[1] % _ALIGNMENT
        pads = [0] * (2 * len(known_dims(group[0].output)) - 1) + [added]
        source = emit("Pad", group[0].input, pads, 1.0)
        for layer in group:
            weight = np.pad(np.column_stack([layer.weight, layer.bias]), ((0, 0), (0, added - 1)))
            replace(layer.output, layer.copy(Emitter(layer.node), source, weight, np.zeros(1)))
        emit.graph.sort()
    return len(groups)


def join_int8_siblings(projections: Iterable[Projection], integers: dict[str, Integers]) -> int:
    """The Split is on the heads' axis, as TensorRT would separate the layers again at any other."""
    siblings: dict[Hashable, list[Projection]] = defaultdict(list)
    for own in projections:
        sizes, found = known_dims(own.heads), integers.get(own.layer.key)
        if found and sizes[-2] * sizes[-1] == len(own.layer.weight):
            siblings[own.layer.input, sizes, found.input.low, found.input.high].append(own)
    groups = [group for group in siblings.values() if len(group) > 1]
    for group in groups:
        emit, (*outer, heads, size) = Emitter(group[0].layer.node), known_dims(group[0].heads)
        rows = np.arange(len(group) * heads * size)
        joint = _stacked(emit, [own.layer for own in group], rows, integers)
        joint = reshape(emit, joint, [*outer, len(group) * heads, size])
        parts = emit.node("Split", [joint, [heads] * len(group)], len(group), axis=len(outer))
        for own, part in zip(group, parts.outputs, strict=True):
            replace(own.heads, part)
        emit.graph.sort()
    return len(groups)


def _stacked(
    emit: Emitter, layers: Sequence[Layer], rows: Array, integers: dict[str, Integers]
) -> ir.Value:
    """Emits one Linear with these `rows` of the layers' stacked weights. Row -1 is all zeros.

    If the layers are INT8, the new one is added to `integers`.
    """

    def select(arrays: Sequence[Array], filler: int = 0) -> Array:
        return np.concatenate([*arrays, np.full_like(arrays[0][:1], filler)])[rows]

    first, key = layers[0], "+".join(layer.key for layer in layers)
    if first.key in integers:
        parts = [integers[layer.key].rounded for layer in layers]
        whole, bias = select([own.whole for own in parts]), select([own.bias for own in parts])
        rounded = RoundedLayer(whole, select([own.steps for own in parts], filler=1), bias)
        integers[key] = with_changes(integers[first.key], output=None, rounded=rounded)
    weight, bias = select([own.weight for own in layers]), select([own.bias for own in layers])
    output = first.copy(emit, first.input, weight, bias, key)
    return shaped(output, [*known_dims(first.output)[:-1], len(rows)], first.output)
