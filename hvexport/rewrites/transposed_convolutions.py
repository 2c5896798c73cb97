"""Turns a transposed convolution into a convolution and a pixel shuffle (a sub-pixel convolution).

    ConvTranspose 2x2, stride 2           Conv 1x1 with 4 times the outputs -> shuffle
    ConvTranspose 4x4, stride 2, pads     Conv 2x2 with 4 times the outputs -> shuffle -> crop

It is then a layer like any other, with an integer kernel on every target. In float that is no
faster, so only the graph that is quantized gets this rewrite. One with groups, or whose new kernel
would be mostly zeros, is left alone and stays in float.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attributes, constant, nodes, operand, operands, replace
from hvexport.graph.shapes import dims, reshape, shaped
from hvexport.rewrites.exact.axes import TO_THE_END
from hvexport.runtime.tensor_spec import Array

_MOST_GROWTH = 2  # in MACs. A 3x3 kernel at stride 2 grows by 16 / 9


@dataclass(frozen=True)
class SubPixel:
    """A convolution whose outputs are ordered by group, place within a stride, and channel."""

    weight: Array
    bias: Array
    pads: list[int]
    strides: list[int]
    crops: list[tuple[int, int]]
    """What to cut from the start and the end of each axis, after the shuffle."""

    @classmethod
    def of(cls, weight: Array, bias: Array, settings: Mapping[str, Any]) -> SubPixel | None:
        """From a ConvTranspose's weight and attributes. None if its padding is automatic."""
        if settings.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
            return None
        if "output_shape" in settings:
            return None
        rank, groups = weight.ndim - 2, settings.get("group", 1)
        strides, dilations = (settings.get(name, [1] * rank) for name in ("strides", "dilations"))
        pads, extra = settings.get("pads", [0] * 2 * rank), settings.get("output_padding")
        spans = [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilations, strict=True)]
        taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]

        # Input n reaches output n * stride + k. Split k into a tap and a place within the stride.
        spread = np.zeros((*weight.shape[:2], *np.multiply(taps, strides)), weight.dtype)
        used = (slice(0, span, step) for span, step in zip(spans, dilations, strict=True))
        spread[:, :, *used] = weight
        pairs = (size for pair in zip(taps, strides, strict=True) for size in pair)
        spread = spread.reshape(groups, -1, weight.shape[1], *pairs)
        tap_axes, place_axes = (tuple(range(first, spread.ndim, 2)) for first in (3, 4))
        spread = np.flip(spread, tap_axes).transpose(0, *place_axes, 2, 1, *tap_axes)

        befores, afters, crops = [], [], []
        for axis, (count, stride) in enumerate(zip(taps, strides, strict=True)):
            end = count * stride - spans[axis] + pads[rank + axis] - (extra[axis] if extra else 0)
            # A whole stride that would be cropped is not computed.
            first, last = min(pads[axis] // stride, count - 1), min(end // stride, count - 1)
            befores.append(count - 1 - first)
            afters.append(count - 1 - last)
            crops.append((pads[axis] - first * stride, end - last * stride))
        biases = np.tile(bias.reshape(groups, -1), prod(strides)).ravel()
        kernels = spread.reshape(len(biases), -1, *taps)
        return cls(kernels, biases, befores + afters, list(strides), crops)


def convert_transposed_convolutions(model: ir.Model) -> int:
    return sum(map(_convert, nodes(model.graph, "ConvTranspose")))


def _convert(node: ir.Node) -> bool:
    weight, settings = constant(node.inputs[1]), attributes(node)
    if weight is None or weight.dtype != np.float32 or weight.ndim != 4:
        return False
    given = operand(node, 2)
    bias = constant(given) if given else np.zeros(weight.shape[1], np.float32)
    if bias is None or settings.get("group", 1) > 1:
        return False
    found, source = SubPixel.of(weight, bias, settings), operands(node)[0]
    if found is None or found.weight.size > _MOST_GROWTH * weight.size:
        return False
    if dims(source) is None and len(set(found.strides)) > 1:  # DepthToSpace has one block size
        return False
    emit, kernel = Emitter(node), list(found.weight.shape[2:])
    terms = [found.weight, *[found.bias] * bool(bias.any())]
    result = emit("Conv", source, *terms, kernel_shape=kernel, pads=found.pads)
    result = _shuffled(emit, result, *found.strides)
    if np.any(found.crops):
        starts, ends = zip(*found.crops, strict=True)
        result = emit("Slice", result, starts, [-end or TO_THE_END for end in ends], [2, 3])
    replace(node.outputs[0], result)
    return True


def _shuffled(emit: Emitter, x: ir.Value, down: int, across: int) -> ir.Value:
    if down * across == 1:
        return x
    if (sizes := dims(x)) is None:
        return emit("DepthToSpace", x, blocksize=down, mode="DCR")
    # As a Transpose, it merges with the layout's own.
    (batch, _, height, width), channels = sizes, sizes[1] // (down * across)
    cut = reshape(emit, x, [batch, down, across, channels, height, width])
    moved = emit("Transpose", cut, perm=[0, 3, 4, 1, 5, 2])
    moved = shaped(moved, [batch, channels, height, down, width, across], x)
    return reshape(emit, moved, [batch, channels, height * down, width * across])
