"""Linears and convolutions. A convolution is a product whose rows list their neighbours."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hvexport.kernels.match.builder import (
    Builder,
    Ids,
    UnsupportedError,
    pieces_of,
    run_width,
    stored_columns,
    stored_rows,
)
from hvexport.kernels.program import BatchedProduct, Depthwise, Product, Rows
from hvexport.quantize.rounding import PAIR_LIMIT, largest_pair_sums
from hvexport.rewrites.transposed_convolutions import SubPixel
from hvexport.runtime.tensor_spec import Array

_NARROWEST_RUN = 4
_RUNS = (7, 8, 6, 5, 4, 3, 2, 1)  # outputs that a depthwise kernel computes at a time, best first


@dataclass(frozen=True)
class Weights:
    """`values` is (outputs, inputs of a group, *kernel), and int8 if there is a `scale`."""

    values: Array
    bias: Array
    scale: Array | None = None
    """For each output: the weights' step times the input's."""
    zero_point: int = 0

    def outputs(self, chosen: slice) -> Weights:
        scale = None if self.scale is None else self.scale[chosen]
        return Weights(self.values[chosen], self.bias[chosen], scale, self.zero_point)


def linear(builder: Builder, x: Ids, weights: Weights) -> Ids:
    """Over the last axis of `x`."""
    matrix = x.reshape(-1, x.shape[-1])
    columns = stored_columns(matrix)
    matrix, inverse = stored_rows(matrix[:, columns])
    if weights.scale is not None and run_width(matrix) < _NARROWEST_RUN - 1:
        matrix = builder.copy(matrix)  # a dot product takes four bytes at a time
    result = _product(builder, pieces_of(matrix), weights.values[:, columns], weights)
    return np.asarray(result[inverse].reshape(*x.shape[:-1], -1))


def convolution(builder: Builder, x: Ids, weights: Weights, attributes: Mapping[str, Any]) -> Ids:
    """`x` is NCHW, or NCW."""
    if x.ndim not in (3, 4) or attributes.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise UnsupportedError("it has three spatial axes, or automatic padding")
    if x.ndim == 3:
        before, after = attributes.get("pads", (0, 0))
        flat = {name: (1, *attributes.get(name, (1,))) for name in ("strides", "dilations")}
        flat |= {"pads": (0, before, 0, after), "group": attributes.get("group", 1)}
        weights = replace(weights, values=weights.values[:, :, None])
        return convolution(builder, x[:, :, None], weights, flat)[:, :, 0]
    window = _Window(
        weights.values.shape[2:],
        attributes.get("strides", (1, 1)),
        attributes.get("dilations", (1, 1)),
        attributes.get("pads", (0, 0, 0, 0)),
        builder.program.padding_id(weights.zero_point, builder.program.type_of(x)),
    )
    pixels, groups = np.moveaxis(x, 1, -1), attributes.get("group", 1)
    if groups > 1 and weights.values.shape[1] == 1 and weights.scale is None:
        return np.moveaxis(_depthwise(builder, pixels, weights, window), -1, 1)
    count = len(weights.values) // groups
    parts = [
        _dense_convolution(
            builder, part, weights.outputs(slice(n * count, (n + 1) * count)), window
        )
        for n, part in enumerate(np.split(pixels, groups, -1))
    ]
    return np.moveaxis(np.concatenate(parts, -1), -1, 1)


def transposed_convolution(
    builder: Builder, x: Ids, weights: Weights, attributes: Mapping[str, Any]
) -> Ids:
    """A convolution with an output for each place within a stride, and a pixel shuffle."""
    found, groups = (
        SubPixel.of(weights.values, weights.bias, attributes),
        attributes.get("group", 1),
    )
    if found is None or weights.scale is not None:
        raise UnsupportedError("it has automatic padding, or quantized weights")
    settings, rank = {"pads": found.pads, "group": groups}, len(found.strides)
    y = convolution(builder, x, Weights(found.weight, found.bias), settings)
    batch, sizes = len(y), y.shape[2:]
    y = y.reshape(batch, groups, *found.strides, -1, *sizes)
    spatial = (axis for n in range(rank) for axis in (3 + rank + n, 2 + n))
    y = y.transpose(0, 1, 2 + rank, *spatial).reshape(batch, -1, *np.multiply(sizes, found.strides))
    return y[..., *(slice(start, -end or None) for start, end in found.crops)]


def batched_product(builder: Builder, left: Ids, right: Ids) -> Ids:
    """Any product of two computed tensors that is not part of an attention."""
    batch, (rows, inner), width = (
        np.broadcast_shapes(left.shape[:-2], right.shape[:-2]),
        left.shape[-2:],
        right.shape[-1],
    )
    first = builder.rows(np.broadcast_to(left, (*batch, rows, inner)).reshape(-1, inner))
    second = builder.rows(np.broadcast_to(right, (*batch, inner, width)).reshape(-1, width))
    matrices = Rows(second.starts.reshape(-1, inner), width)
    product = BatchedProduct(rows=len(first.starts), width=width, left=first, right=matrices)
    return builder.add(product).reshape(*batch, rows, width)


@dataclass(frozen=True)
class _Window:
    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    padding_id: int

    def padded(self, pixels: Ids) -> Ids:
        """`pixels` is (batch, height, width, anything)."""
        top, left, bottom, right = self.pads
        return np.pad(
            pixels, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=self.padding_id
        )

    def patches(self, padded: Ids) -> Ids:
        """(batch, output height, output width, anything, kernel height, kernel width)."""
        reach = [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]
        windows = sliding_window_view(padded, reach, (1, 2))
        (down, across), (dy, dx) = self.strides, self.dilations
        return np.asarray(windows[:, ::down, ::across, :, ::dy, ::dx])


def _dense_convolution(builder: Builder, pixels: Ids, weights: Weights, window: _Window) -> Ids:
    channels, values = pixels.shape[-1], weights.values
    if run_width(pixels.reshape(-1, channels)) < _NARROWEST_RUN or values[0, 0].size == 1:
        # In an image's planes, runs of memory lie along the kernel's width, once it is padded.
        padded = builder.dense(window.padded(pixels)) if any(window.pads) else pixels
        patches = window.patches(padded)
        flat = replace(weights, values=values.reshape(len(values), -1))
        return linear(builder, patches.reshape(*patches.shape[:3], -1), flat)
    pieces, columns, first = [], [], 0
    for piece in pieces_of(pixels.reshape(-1, channels)):
        patches = window.patches(window.padded(piece.starts.reshape(*pixels.shape[:3], -1)))
        pieces.append(Rows(patches.reshape(math.prod(patches.shape[:3]), -1), piece.width))
        own = values[:, first : (first := first + piece.taps * piece.width)]
        own = own.reshape(len(values), piece.taps, piece.width, -1).transpose(0, 1, 3, 2)
        columns.append(own.reshape(len(values), -1))
    result = _product(builder, pieces, np.concatenate(columns, 1), weights)
    return result.reshape(*patches.shape[:3], -1)


def _product(builder: Builder, pieces: list[Rows], matrix: Array, weights: Weights) -> Ids:
    """`matrix` is (outputs, inputs), with the inputs in the pieces' order."""
    scale = weights.scale
    if scale is not None:
        matrix, scale = _without_saturation(matrix, scale, pieces)
    product = Product(
        rows=len(pieces[0].starts),
        width=len(matrix),
        pieces=pieces,
        weight=matrix.T,
        bias=weights.bias,
        scale=scale,
        zero_point=weights.zero_point,
    )
    return builder.add(product)


def _without_saturation(matrix: Array, scale: Array, pieces: list[Rows]) -> tuple[Array, Array]:
    """Rounding bounded each pair of weights, but the pieces may pair them differently."""
    ends = np.cumsum([piece.taps * piece.width for piece in pieces])[:-1]
    runs = [
        part.reshape(len(matrix), piece.taps, piece.width).transpose(0, 2, 1).astype(np.int32)
        for part, piece in zip(np.split(matrix, ends, 1), pieces, strict=True)
    ]
    sums = np.max([largest_pair_sums(run) for run in runs], 0)
    shrink = np.where(sums > PAIR_LIMIT, sums / (PAIR_LIMIT - 1), 1)
    return np.rint(matrix / shrink[:, None]).astype(np.int8), (scale * shrink).astype(np.float32)


def _depthwise(builder: Builder, pixels: Ids, weights: Weights, window: _Window) -> Ids:
    channels = pixels.shape[-1]
    starts = builder.rows(pixels.reshape(-1, channels)).starts.reshape(*pixels.shape[:3], 1)
    padded = window.padded(starts)
    outputs = window.patches(padded).shape[:3]
    run, stride = next(run for run in _RUNS if outputs[2] % run == 0), window.strides[1]
    span = (run - 1) * stride + (window.kernel[1] - 1) * window.dilations[1] + 1
    wide = replace(
        window,
        kernel=(window.kernel[0], span),
        strides=(window.strides[0], run * stride),
        dilations=(window.dilations[0], 1),
    )
    source = Rows(wide.patches(padded).reshape(-1, window.kernel[0] * span), channels)
    multiplier = len(weights.values) // channels  # the outputs that each input channel has
    parts = [
        builder.add(
            Depthwise(
                rows=int(np.prod(outputs)),
                width=channels,
                source=source,
                weight=weights.values[n::multiplier, 0].transpose(1, 2, 0),
                bias=weights.bias[n::multiplier],
                run=run,
                stride=stride,
                dilation=window.dilations[1],
            )
        )
        for n in range(multiplier)
    ]
    return np.stack(parts, -1).reshape(*outputs, -1)
