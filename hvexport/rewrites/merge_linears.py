"""Merges two consecutive Linears into one, unless they form a bottleneck that is cheaper as two."""

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import chain_into, channel_axes, replay
from hvexport.graph.edit import Emitter, replace, sole_consumer
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, known_dims
from hvexport.runtime.tensor_spec import Array


def merge_linears(model: ir.Model) -> int:
    return sum(map(_merge, layers(model.graph)))


def composed(first: Layer, second: Layer) -> tuple[Array, Array, str]:
    """The weight, bias and key of the layer that computes `second(first(x))`."""
    outer = second.weight.astype(np.float64)
    return outer @ first.weight, outer @ first.bias + second.bias, f"{first.key}+{second.key}"


def ends_whole(start: ir.Value, chain: list[ir.Node], axis: int) -> bool:
    """Whether, after `chain`, `axis` holds exactly the last axis of `start`."""
    end = known_dims(chain[-1].outputs[0] if chain else start)
    axes = channel_axes(start, chain)
    if axes is None or end[axis] != known_dims(start)[-1]:
        return False
    return [len(end) - 1, *axes][-1] == axis % len(end)


def _merge(second: Layer) -> bool:
    start, chain = chain_into(second.input)
    first = Layer.making(start)
    if first is None or first.is_conv or second.is_conv or not sole_consumer(start):
        return False
    if dims(start) is None or not ends_whole(start, chain, -1):
        return False
    if len(second.weight) * first.weight.shape[1] > first.weight.size + second.weight.size:
        return False
    emit = Emitter(second.node)
    source = replay(emit, start, chain, first.input)
    replace(second.output, second.copy(emit, source, *composed(first, second)))
    return True
