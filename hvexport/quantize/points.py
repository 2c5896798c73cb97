"""Finds the quantization points: each tensor that layers read, together with those layers."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import pattern_for
from hvexport.graph.edit import operands, producer
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, one_sample
from hvexport.rewrites.affines.change import Change
from hvexport.rewrites.affines.upstream import absorb_upstream

# A layer with fewer input channels, such as the first on RGB, leaves the SIMD lanes mostly empty.
_MIN_CHANNELS = 8
# Below this, starting a kernel costs more than the arithmetic.
_MIN_MACS = 100_000


@dataclass(frozen=True)
class QuantizationPoint:
    """Layers that share one quantizer, and so run in INT8 or stay in float together."""

    layers: tuple[Layer, ...]

    @property
    def key(self) -> str:
        return self.layers[0].key

    @property
    def input(self) -> ir.Value:
        return self.layers[0].input

    @property
    def channel_axis(self) -> int:
        return self.layers[0].channel_axis

    @property
    def channels(self) -> int:
        return int(self.layers[0].weight.shape[1] * self.layers[0].groups)

    @property
    def is_conv(self) -> bool:
        """Whether it stays a convolution on every target."""
        return not self.layers[0].can_be_matmul

    @property
    def is_depthwise(self) -> bool:
        return bool(self.layers[0].weight.shape[1] == 1)

    @cached_property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)

    @property
    def weights(self) -> int:
        return sum(layer.weight.size for layer in self.layers)

    @cached_property
    def input_size(self) -> int:
        return prod(one_sample(dims(self.input) or (self.channels,)))

    @cached_property
    def reads_norm(self) -> bool:
        value = self.input
        while node := producer(value, "Reshape", "Transpose", "Gather"):
            value = operands(node)[0]
        return producer(value, "LayerNormalization") is not None

    @cached_property
    def absorbs_scale(self) -> bool:
        return self._absorbs(scales=True)

    @cached_property
    def absorbs_shift(self) -> bool:
        return self._absorbs(scales=False)

    def _absorbs(self, scales: bool) -> bool:
        """Whether the operators upstream can scale, or else shift, each channel of the input."""
        if dims(self.input) is None:
            return False
        uneven = np.arange(2, self.channels + 2, dtype=np.float32)
        change = Change(pattern_for(self.input, uneven, self.channel_axis), scales)
        readers = [layer.node for layer in self.layers]
        return absorb_upstream(self.input, change, readers) is not None


def find_points(graph: ir.Graph) -> list[QuantizationPoint]:
    grouped: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers(graph):
        if layer.weight.ndim in (2, 4) and layer.weight.shape[1] * layer.groups >= _MIN_CHANNELS:
            # Larger kernels each see different patches, so each needs its own statistics.
            pointwise = layer.can_be_matmul and not layer.is_strided
            grouped[(layer.input, layer.is_conv) if pointwise else layer.node].append(layer)
    points = [QuantizationPoint(tuple(group)) for group in grouped.values()]
    return [point for point in points if point.macs >= _MIN_MACS or dims(point.input) is None]


def total_macs(graph: ir.Graph) -> int:
    return sum(layer.macs for layer in layers(graph))
