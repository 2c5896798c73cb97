"""Rounds the weights of each quantization point, and writes the result into a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
import torch

from hvexport.graph.edit import Emitter
from hvexport.graph.layers import Layer
from hvexport.quantize.encodings import Encoding, OutputBounds, Summary
from hvexport.quantize.points import QuantizationPoint, find_points
from hvexport.quantize.ranges import Range
from hvexport.quantize.rounding import PAIR_LIMIT, largest_pair_sums, round_weights
from hvexport.quantize.statistics import Moments
from hvexport.rewrites.affines import fold_upstream
from hvexport.runtime.tensor_spec import Array


@dataclass(frozen=True)
class RoundedLayer:
    whole: Array  # int8, shaped like the layer's weight
    steps: Array
    bias: Array

    @property
    def weight(self) -> Array:
        return self.whole * self.steps.reshape(-1, *[1] * (self.whole.ndim - 1))


@dataclass(frozen=True)
class RoundedPoint:
    shift: Array
    scale: Array
    range: Range
    output: OutputBounds | None
    layers: dict[str, RoundedLayer]


@dataclass(frozen=True)
class Integers:
    """What a target needs to give a layer an integer kernel.

    It stays valid in any layout, and after any scale is folded into the layer's outputs.
    """

    input: Range
    output: OutputBounds | None
    rounded: RoundedLayer

    def weights(self, layer: Layer) -> tuple[Array, Array]:
        """The layer's weights as int8, and the quantization scale of each output channel."""
        peaks, integer_peaks = (
            np.abs(weight).reshape(len(weight), -1).max(axis=1)
            for weight in (layer.weight, self.rounded.whole)
        )
        steps = np.where(peaks > 0, peaks / integer_peaks.clip(min=1), self.rounded.steps).astype(
            np.float32
        )
        # A layout that reorders the input channels makes new pairs, which must not saturate either.
        was_safe = largest_pair_sums(self.rounded.whole.astype(np.int32)) <= PAIR_LIMIT
        sums = largest_pair_sums(layer.weight)
        unsafe = was_safe & (np.rint(sums / steps) > PAIR_LIMIT)
        steps[unsafe] = sums[unsafe] / (PAIR_LIMIT - 1)
        return np.rint(layer.weight / layer.per_output(steps)).astype(np.int8), steps

    def output_range(self, layer: Layer) -> Range:
        """The output range, corrected for whatever was folded into the layer since calibration."""
        assert self.output is not None
        folded_scale = self.weights(layer)[1] / self.rounded.steps
        low, high = (
            (bound - self.rounded.bias) * folded_scale + layer.bias
            for bound in (self.output.low, self.output.high)
        )
        return Range(min(float(low.min()), 0.0), max(float(high.max()), 0.0))


def round_shared_weights(
    point: QuantizationPoint, scale: Array, uses: Sequence[Moments], paired: bool, in_fours: bool
) -> tuple[Array, Array]:
    """The whole numbers and their steps. Rounding errors are compensated over all `uses`."""
    first, rows, covariance = point.layers[0], sum(use.rows for use in uses), None
    if uses:
        divisor = torch.from_numpy(_per_patch(first, scale))
        pooled = reduce(torch.add, (use.covariance.mul_(use.rows / rows) for use in uses))
        covariance = pooled / divisor / divisor.mT
    weight = np.concatenate([layer.weight for layer in point.layers]) * first.per_weight(scale)
    whole, steps = round_weights(weight, first.groups, covariance, rows, paired, in_fours)
    return whole.astype(np.int8), steps


def _per_patch(layer: Layer, per_channel: Array) -> Array:
    return per_channel.repeat(layer.weight[0, 0].size).reshape(layer.groups, 1, -1)


def round_point(
    point: QuantizationPoint,
    summary: Summary,
    encoding: Encoding,
    weights: tuple[Array, Array],
    moments: Moments | None,
    correct_bias: bool,
) -> RoundedPoint:
    """`weights` comes from `round_shared_weights`."""
    first, shift, scale = point.layers[0], summary.shift(encoding), summary.scale(encoding)
    groups, per_patch, (whole, steps) = first.groups, partial(_per_patch, first), weights
    original = np.concatenate([layer.weight for layer in point.layers])
    rounded = whole * first.per_output(steps)

    def response(weights: Array, patch: Array) -> Array:
        return np.ravel((weights.reshape(groups, -1, patch.shape[2]) * patch).sum(2, np.float64))

    # Set the bias so that the output is exact at one input: the mean with bias correction, and
    # otherwise the equalization offset.
    anchor = per_patch(shift)
    if correct_bias:
        anchor = (
            moments.mean.numpy()[:, None]
            if moments and first.is_padded
            else per_patch(summary.mean)
        )
    bias = np.concatenate([layer.bias for layer in point.layers]) + response(original, anchor)
    bias -= response(rounded, (anchor - per_patch(shift)) / per_patch(scale))
    ends = np.cumsum([len(layer.weight) for layer in point.layers])[:-1]
    parts = (np.split(a, ends) for a in (whole, steps, bias.astype(np.float32)))
    keys = (layer.key for layer in point.layers)
    return RoundedPoint(
        shift,
        scale,
        encoding.range,
        summary.output,
        dict(zip(keys, map(RoundedLayer, *parts, strict=True), strict=True)),
    )


def equalized(
    emit: Emitter, point: QuantizationPoint, rounded: RoundedPoint
) -> tuple[ir.Value, list[ir.Node]]:
    """Emits the activation equalization of the point's input. Returns its output and its nodes."""
    value, added = point.input, []
    shape = (-1, *[1] * (-1 - point.channel_axis))
    steps = [("Mul", 1 / rounded.scale, 1), ("Add", -rounded.shift / rounded.scale, 0)]
    for op_type, values, neutral in steps:
        if (values != neutral).any():
            added.append(emit.node(op_type, [value, values.reshape(shape)]))
            value = added[-1].outputs[0]
    return value, added


def planned_points(model: ir.Model, plan: Mapping[str, RoundedPoint]) -> list[QuantizationPoint]:
    return [point for point in find_points(model.graph) if point.key in plan]


def apply_plan(model: ir.Model, plan: Mapping[str, RoundedPoint]) -> dict[str, Integers]:
    """Gives the planned layers their equalized inputs and rounded weights, still as floats."""
    integers: dict[str, Integers] = {}
    added: list[ir.Node] = []
    for point in planned_points(model, plan):
        rounded = plan[point.key]
        value, affines = equalized(Emitter(point.layers[0].node), point, rounded)
        added += affines
        for layer in point.layers:
            own = rounded.layers[layer.key]
            layer.node.replace_input_with(0, value)
            layer.update(own.weight, own.bias)
            integers[layer.key] = Integers(rounded.range, rounded.output, own)
    fold_upstream(added)
    return integers
