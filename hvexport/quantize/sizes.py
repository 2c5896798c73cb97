"""Typical sizes for layers whose size varies, since the cost models need each layer's MACs.

A size varies with a dynamic height and width, or with the number of a detector's proposals.
"""

from collections.abc import Iterable, Mapping
from math import prod

import onnx_ir as ir

from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, set_typical_size

LayerSizes = dict[str, tuple[int, int]]
"""For each such layer, the number of values in its input and in its output, for one sample."""


def measure_sizes(model: ir.Model, batches: Iterable[Feeds]) -> LayerSizes:
    """The means over `batches`, which are read only if a size varies."""
    varying = _varying(model.graph)
    if not varying:
        return {}
    batches = list(batches)
    values = [value for layer in varying for value in (layer.input, layer.output)]
    shapes = list(map(Evaluator(model, values, shapes_only=True), batches))
    first = model.graph.inputs[0]
    is_batched = bool(first.shape and first.shape[0] == "batch")
    samples = sum(len(feeds[first.name or ""]) if is_batched else 1 for feeds in batches)
    means = [
        max(sum(prod(shape.tolist()) for shape in own) // samples, 1)
        for own in zip(*shapes, strict=True)
    ]
    return {layer.key: (means[2 * n], means[2 * n + 1]) for n, layer in enumerate(varying)}


def assume_sizes(graph: ir.Graph, sizes: Mapping[str, tuple[int, int]]) -> None:
    for layer in _varying(graph):
        for value, size in zip((layer.input, layer.output), sizes.get(layer.key, ()), strict=False):
            set_typical_size(value, size)


def _varying(graph: ir.Graph) -> list[Layer]:
    return [layer for layer in layers(graph) if None in (dims(layer.input), dims(layer.output))]
