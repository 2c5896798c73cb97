"""Activation statistics for calibration. Their size does not depend on the number of images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from operator import call
from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from hvexport.graph.edit import attribute
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.graph.layers import Layer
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
_KEPT_BATCHES, _KEPT_BYTES = 100, 1 << 27


class Histogram:
    """One histogram per channel, in two halves that take alternate batches, for cross-validation.

    Bins widen with distance from the first batch's mean, so no range need be known beforehand.
    """

    def __init__(self, first_rows: Tensor) -> None:
        self._centre = first_rows.mean(0)
        spread = (first_rows - self._centre).abs().mean(0)
        self._unit = spread.clamp(min=float(first_rows.abs().mean()) / 16 + 1e-20) / 2
        self.counts = torch.zeros(2, len(spread), _BINS)
        self.low = torch.full((2, len(spread)), torch.inf)
        self.high = -self.low
        self._sum, self._rows, self._half = torch.zeros(len(spread), dtype=torch.float64), 0, 0

    def add(self, rows: Tensor, sample: Tensor) -> None:
        half = self._half = 1 - self._half
        self.low[half] = self.low[half].minimum(rows.amin(0))
        self.high[half] = self.high[half].maximum(rows.amax(0))
        self._sum += rows.sum(0)
        self._rows += len(rows)
        offset = (sample - self._centre) / self._unit
        place = offset.abs().log1p_().mul_(_BINS_PER_NEPER).copysign_(offset).add_(_BINS / 2)
        bins = place.clamp_(0, _BINS - 1).long().T
        self.counts[half].scatter_add_(1, bins, torch.ones(1).expand(bins.shape))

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
    run, random = Evaluator(model, taps), torch.Generator().manual_seed(0)
    found: dict[str, Statistics] = {}

    def count(key: str, array: Array) -> None:
        counts[key] = counts.get(key, 0) + count_inputs(array)

    def updates(feeds: Feeds) -> Iterator[Callable[[], None]]:
        """The updates for one batch. They can run in any order, as all sampling happens here."""
        arrays = dict(zip(taps, run(feeds), strict=True))
        size = sum(array.nbytes for own in kept for array in own.values())
        if len(kept) < _KEPT_BATCHES and size < _KEPT_BYTES:
            kept.append({value.name or "": arrays[value].copy() for value in model.graph.outputs})
        for point in points:
            layer = point.layers[0]
            if not arrays[point.input].size:
                continue
            rows = _rows(arrays[point.input], point)
            outputs = _rows(arrays[layer.output], point) if point.is_conv else None
            if point.key not in found:
                narrow = prod(layer.weight.shape[1:]) <= _WIDEST_COVARIANCE
                found[point.key] = Statistics(
                    Histogram(rows),
                    Moments() if narrow else None,
                    None if outputs is None else Histogram(outputs),
                )
            statistics, sample = found[point.key], _sample(rows, random)
            yield partial(statistics.inputs.add, rows, sample)
            if statistics.outputs and outputs is not None:
                yield partial(statistics.outputs.add, outputs, _sample(outputs, random))
            if statistics.moments:
                patches = (
                    _patches(arrays[point.input], layer, random)
                    if prod(layer.weight.shape[2:]) > 1
                    else sample.view(len(sample), layer.groups, -1).transpose(0, 1)
                )
                yield partial(statistics.moments.add, patches)
        yield from (partial(count, own.key, arrays[own.input]) for own in activations)

    for feeds in batches:
        parallel_map(call, updates(feeds))
    parallel_map(Moments.flush, [own.moments for own in found.values() if own.moments])
    return Gathered(found, counts, kept)


def _rows(array: Array, point: QuantizationPoint) -> Tensor:
    rows = torch.from_numpy(array).movedim(point.channel_axis, -1).flatten(0, -2)
    if not rows.sum().isfinite():
        raise InputError(
            f"the calibration inputs give NaN or infinity at {point.key}: check them, and the "
            "preprocessing"
        )
    return rows


def _sample(rows: Tensor, random: torch.Generator) -> Tensor:
    if len(rows) <= _ROWS_PER_BATCH:
        return rows.contiguous()
    return rows[torch.randint(len(rows), (_ROWS_PER_BATCH,), generator=random)]


def _patches(array: Array, layer: Layer, random: torch.Generator) -> Tensor:
    top, left, bottom, right = attribute(layer.node, "pads", [0] * 4)
    windows = functional.pad(torch.from_numpy(array), [left, right, top, bottom])
    steps, gaps = (attribute(layer.node, name, [1, 1]) for name in ("strides", "dilations"))
    for axis, size, step, gap in zip((2, 3), layer.weight.shape[2:], steps, gaps, strict=True):
        windows = windows.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    count = min(_ROWS_PER_BATCH // (8 if layer.groups > 1 else 2), windows[:, 0, ..., 0, 0].numel())
    image, row, column = (
        torch.randint(windows.shape[axis], (count,), generator=random) for axis in (0, 2, 3)
    )
    return windows[image, :, row, column].reshape(count, layer.groups, -1).transpose(0, 1)
