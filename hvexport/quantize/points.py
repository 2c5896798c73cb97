"""Finds the quantization points: each tensor that layers read, together with those layers."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import pattern_for
from hvexport.graph.edit import nodes, operands, producer
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, infer_shapes, sample_size
from hvexport.rewrites.affines.change import Change
from hvexport.rewrites.affines.upstream import absorb_upstream
from hvexport.rewrites.simplify import tidy
from hvexport.rewrites.transposed_convolutions import convert_transposed_convolutions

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
    def parameters(self) -> Hashable:
        """Equal for points that apply the same weights in the same way."""
        return tuple((own.node.inputs[1], own.groups, own.is_padded) for own in self.layers)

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
        return sample_size(self.input) or self.channels

    @cached_property
    def reads_norm(self) -> bool:
        return producer(_before_moves(self.input), "LayerNormalization") is not None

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


def quantizable(model: ir.Model) -> ir.Model:
    """The model, or a copy in which its transposed convolutions have become ordinary ones."""
    if not any(nodes(model.graph, "ConvTranspose")):
        return model
    copy = model.clone()
    convert_transposed_convolutions(copy)
    tidy(copy)
    infer_shapes(copy)
    return copy


def find_points(graph: ir.Graph) -> list[QuantizationPoint]:
    grouped: dict[object, list[Layer]] = defaultdict(list)
    for layer in layers(graph):
        if _decodes_distribution(layer):
            continue
        if layer.weight.ndim in (2, 4) and layer.weight.shape[1] * layer.groups >= _MIN_CHANNELS:
            # Larger kernels each see different patches, so each needs its own statistics.
            pointwise = layer.can_be_matmul and not layer.is_strided
            grouped[(layer.input, layer.is_conv) if pointwise else layer.node].append(layer)
    points = [QuantizationPoint(tuple(group)) for group in grouped.values()]
    # Even a small use of shared weights is quantized, or the file would hold them in float too.
    large = {p.parameters for p in points if p.macs >= _MIN_MACS or dims(p.input) is None}
    return [point for point in points if point.parameters in large]


def uses_of_weights(points: Mapping[str, QuantizationPoint]) -> dict[str, list[str]]:
    """For each point, all those with the same weights, as in a head that pyramid levels share.

    Each use has its own activation range. They share their channel scales and their rounding, so
    that a file holds the weights once.
    """
    uses: dict[Hashable, list[str]] = defaultdict(list)
    for key, point in points.items():
        uses[point.parameters].append(key)
    return {key: uses[point.parameters] for key, point in points.items()}


def _decodes_distribution(layer: Layer) -> bool:
    """Whether it takes the mean of a softmax over bins, as some detectors do for each box edge."""
    source = _before_moves(layer.input)
    return len(layer.weight) == 1 and producer(source, "Softmax") is not None


def _before_moves(value: ir.Value) -> ir.Value:
    while node := producer(value, "Reshape", "Transpose", "Gather"):
        value = operands(node)[0]
    return value


def total_macs(graph: ir.Graph) -> int:
    return sum(layer.macs for layer in layers(graph))
