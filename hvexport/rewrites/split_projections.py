"""Splits a layer whose output is only read in groups of channels into one layer per group.

    qkv = Linear(x); q, k, v = split(qkv)    ->    q, k, v = Linear(x), Linear(x), Linear(x)

The split then needs no copy, unused channels are never computed, and each part can absorb its own
scale. A layer is left alone if any consumer reads its whole output or slices its rows.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import (
    along,
    compact,
    evaluate_movement,
    is_data_movement,
    pattern_for,
    readers,
    spread,
    touched_axes,
)
from hvexport.graph.edit import Emitter, operands, replace
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, known_dims, one_sample, reshape
from hvexport.runtime.tensor_spec import Array


def split_projections(model: ir.Model) -> int:
    return sum(map(_split, layers(model.graph)))


def _split(layer: Layer) -> bool:
    cuts = readers(layer.output)
    if not cuts or layer.groups > 1 or dims(layer.output) is None:
        return False
    parts: dict[ir.Value, Array] = {}
    for cut in cuts:
        if cut.op_type not in ("Slice", "Split") or not is_data_movement(cut):
            return False
        if (found := _channels(layer, cut)) is None:
            return False
        parts.update({v: c for v, c in zip(cut.outputs, found, strict=True) if _is_read(v)})
    if sum(map(len, parts.values())) > len(layer.weight):
        return False
    weight, bias, key, source = layer.weight, layer.bias, layer.key, layer.input
    results = []
    for value, channels in parts.items():
        emit = Emitter(layer.node)
        part = layer.copy(emit, source, weight[channels], bias[channels], f"{key}[{channels[0]}:]")
        results.append((value, reshape(emit, part, known_dims(value))))
    for value, result in results:
        replace(value, result)
    return True


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _channels(layer: Layer, cut: ir.Node) -> list[Array] | None:
    """The channels that each output of `cut` holds, if it keeps every position, in order."""
    axis, sizes = layer.channel_axis, list(one_sample(known_dims(layer.output)))
    seen = one_sample(known_dims(operands(cut)[0]))
    positions = np.arange(prod(sizes)).reshape(seen)
    numbered = spread(pattern_for(layer.output, np.arange(sizes[axis]), axis), layer.output)
    if any(known_dims(cut.inputs[0])[a] != seen[a] for a in touched_axes(cut)):
        return None
    found = []
    for kept in evaluate_movement(cut, [positions]):
        per_channel = positions.size // len(layer.weight)
        if kept.size == 0 or kept.size % per_channel:
            return None
        sizes[axis] = kept.size // per_channel
        kept = kept.reshape(sizes)
        channels = along(compact(numbered.reshape(-1)[kept]), axis, sizes[axis])
        if (
            channels is None
            or (positions.reshape(numbered.shape).take(channels, axis) != kept).any()
        ):
            return None
        found.append(channels)
    return found
