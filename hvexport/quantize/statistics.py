"""Activation statistics for calibration. Their size does not depend on the number of images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import count
from math import prod
from operator import methodcaller
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from hvexport.graph.edit import attribute
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.quantize.activations import Activation
from hvexport.quantize.approximations import count_inputs
from hvexport.quantize.points import QuantizationPoint
from hvexport.quantize.threads import parallel_map
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Array

_BINS = 384
_BINS_PER_NEPER = 20
_ROWS_PER_BATCH = 512
_ROWS_PER_UPDATE = 384
_WIDEST_COVARIANCE = 6144
_BAND = 384
_KEPT_BYTES = 1 << 27
KEPT_OUTPUTS = 100
"""For how many batches the float outputs are kept, to estimate accuracy against."""


class Histogram:
    """One histogram per channel, in two halves that take alternate batches, for cross-validation.

    Bins widen with distance from the first batch's mean, so no range need be known beforehand.
    """

    def __init__(self, first: Tensor) -> None:
        self._centre = first.mean((0, 2))
        spread = (first - self._centre[:, None]).abs().mean((0, 2))
        self._unit = spread.clamp(min=float(first.abs().mean()) / 16 + 1e-20) / 2
        self.counts = torch.zeros(2, len(spread), _BINS)
        self.low = torch.full((2, len(spread)), torch.inf)
        self.high = -self.low
        self._sum, self._rows, self._half = torch.zeros(len(spread), dtype=torch.float64), 0, 0

    def add(self, values: Tensor, sample: Tensor) -> None:
        """`values` is (before, channels, after), and `sample` is (rows, channels)."""
        half = self._half = 1 - self._half
        torch.minimum(self.low[half], values.amin((0, 2)), out=self.low[half])
        torch.maximum(self.high[half], values.amax((0, 2)), out=self.high[half])
        self._sum += values.sum((0, 2))
        self._rows += values[:, 0].numel()
        if not self.is_finite():
            return
        offset = (sample.numpy() - self._centre.numpy()) / self._unit.numpy()
        place = np.copysign(np.log(np.abs(offset) + 1) * _BINS_PER_NEPER, offset) + _BINS / 2
        bins = place.clip(0, _BINS - 1).astype(np.intp) + np.arange(place.shape[1]) * _BINS
        np.add.at(self.counts[half].numpy().ravel(), bins.ravel(), np.float32(1))

    def is_finite(self) -> bool:
        return bool(np.isfinite(self._sum.numpy()).all())

    @property
    def mean(self) -> Tensor:
        return (self._sum / self._rows).float()

    @property
    def values(self) -> Tensor:
        """The value that each bin of each channel represents."""
        place = (torch.arange(_BINS) + 0.5 - _BINS / 2) / _BINS_PER_NEPER
        values = self._centre[:, None] + self._unit[:, None] * place.abs().expm1().copysign(place)
        return values.clamp(self.low.amin(0)[:, None], self.high.amax(0)[:, None])


class Moments:
    """The mean and covariance of the patches that each group of a layer's weights multiplies."""

    def __init__(self) -> None:
        self.rows = 0
        self._pending: list[Tensor] = []
        self._origin = self._sum = torch.zeros(())
        # The matrix is symmetric, so each band of rows is stored only from the diagonal on.
        self._bands: dict[int, Tensor] = {}

    def add(self, patches: Tensor) -> None:
        """`patches` is (groups, rows, weights per output)."""
        self._pending.append(patches.clone())
        if sum(part.shape[1] for part in self._pending) >= _ROWS_PER_UPDATE:
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        patches, self._pending = torch.cat(self._pending, 1), []
        if not self.rows:  # centre near the mean, to avoid cancellation in float32
            groups, _, width = patches.shape
            self._origin = patches.mean(1, keepdim=True)
            for at in range(0, width, _BAND):
                self._bands[at] = torch.zeros(groups, min(width - at, _BAND), width - at)
        patches -= self._origin
        self.rows += patches.shape[1]
        self._sum = self._sum + patches.sum(1, keepdim=True)
        for at, band in self._bands.items():
            band.baddbmm_(patches[:, :, at : at + _BAND].mT, patches[:, :, at:])

    @property
    def mean(self) -> Tensor:
        return (self._origin + self._sum / self.rows)[:, 0]

    @property
    def covariance(self) -> Tensor:
        offset = self._sum / self.rows
        groups, _, width = offset.shape
        products = torch.empty(groups, width, width)
        for at, band in self._bands.items():
            products[:, at:, at : at + _BAND] = band.mT
            products[:, at : at + _BAND, at:] = band
        return products.div_(self.rows).sub_(offset.mT * offset)


@dataclass
class Statistics:
    inputs: Histogram
    moments: Moments | None
    outputs: Histogram | None  # of a convolution, which some targets must quantize as well


class Gathered(NamedTuple):
    statistics: dict[str, Statistics]
    """For each quantization point."""
    counts: dict[str, Array]
    """A histogram of each activation's inputs."""
    outputs: list[dict[str, Array]]
    """The model's outputs for the first batches."""


def gather(
    model: ir.Model,
    points: list[QuantizationPoint],
    activations: list[Activation],
    batches: Iterable[Feeds],
) -> Gathered:
    convs = [point for point in points if point.is_conv]
    taps = [*(point.input for point in points), *(point.layers[0].output for point in convs)]
    taps += [activation.input for activation in activations] + list(model.graph.outputs)
    counts: dict[str, Array] = {}
    kept: list[dict[str, Array]] = []
    run, collectors = Evaluator(model, taps), list(map(_Collector, points, count()))
    for feeds in batches:
        arrays = dict(zip(taps, run(feeds), strict=True))
        size = sum(array.nbytes for own in kept for array in own.values())
        if len(kept) < KEPT_OUTPUTS and size < _KEPT_BYTES:
            kept.append({value.name or "": arrays[value].copy() for value in model.graph.outputs})
        parallel_map(methodcaller("add", arrays), collectors)
        for own in activations:
            counts[own.key] = counts.get(own.key, 0) + count_inputs(arrays[own.input])
    found = {own.point.key: own.statistics for own in collectors if own.statistics}
    parallel_map(Moments.flush, [own.moments for own in found.values() if own.moments])
    return Gathered(found, counts, kept)


class _Collector:
    """Updates one point's statistics. It has its own seed, so that points can run in any order."""

    def __init__(self, point: QuantizationPoint, seed: int) -> None:
        self.point, self._layer = point, point.layers[0]
        self.statistics: Statistics | None = None
        self._random, self._weight_shape = np.random.default_rng(seed), self._layer.weight.shape

    def add(self, arrays: Mapping[ir.Value, Array]) -> None:
        point, layer = self.point, self._layer
        if not (array := arrays[point.input]).size:
            return
        inputs = self._view(array)
        outputs = self._view(arrays[layer.output]) if point.is_conv else None
        if self.statistics is None:
            moments = Moments() if prod(self._weight_shape[1:]) <= _WIDEST_COVARIANCE else None
            self.statistics = Statistics(
                Histogram(inputs), moments, None if outputs is None else Histogram(outputs)
            )
        statistics, sample = self.statistics, self._sample(inputs)
        statistics.inputs.add(inputs, sample)
        if statistics.outputs and outputs is not None:
            statistics.outputs.add(outputs, self._sample(outputs))
        if not statistics.inputs.is_finite() or (
            statistics.outputs and not statistics.outputs.is_finite()
        ):
            raise InputError(
                f"the calibration inputs give NaN or infinity at {point.key}: check them, and the "
                "preprocessing"
            )
        if statistics.moments:
            patches = self._patches(array) if prod(self._weight_shape[2:]) > 1 else sample
            statistics.moments.add(patches.view(len(patches), layer.groups, -1).transpose(0, 1))

    def _view(self, array: Array) -> Tensor:
        """As (before, channels, after), which takes no copy in any layout."""
        axis = self.point.channel_axis % array.ndim
        return torch.from_numpy(array).reshape(prod(array.shape[:axis]), array.shape[axis], -1)

    def _sample(self, values: Tensor) -> Tensor:
        """As (rows, channels)."""
        before, channels, after = values.shape
        if before * after <= _ROWS_PER_BATCH:
            return values.mT.reshape(-1, channels).contiguous()
        first, last = np.divmod(self._random.integers(before * after, size=_ROWS_PER_BATCH), after)
        return torch.from_numpy(values.numpy()[first, :, last]).contiguous()

    def _patches(self, array: Array) -> Tensor:
        """Some of the patches that the convolution's weights multiply, one in each row."""
        node, sides = self._layer.node, self._weight_shape[2:]
        top, left, bottom, right = attribute(node, "pads", [0] * 4)
        padded = np.pad(array, [(0, 0), (0, 0), (top, bottom), (left, right)])
        steps, gaps = (attribute(node, name, [1, 1]) for name in ("strides", "dilations"))
        spans = tuple((side - 1) * gap + 1 for side, gap in zip(sides, gaps, strict=True))
        windows = sliding_window_view(padded, spans, (2, 3))
        windows = windows[:, :, :: steps[0], :: steps[1], :: gaps[0], :: gaps[1]]
        places = np.take(windows.shape, (0, 2, 3))
        wanted = min(_ROWS_PER_BATCH // (8 if self._layer.groups > 1 else 2), places.prod())
        image, row, column = self._random.integers(places[:, None], size=(3, wanted))
        return torch.from_numpy(windows[image, :, row, column].reshape(wanted, -1))
