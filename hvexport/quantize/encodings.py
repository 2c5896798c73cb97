"""Chooses how each quantization point's input maps to 8 bits: equalization, then one range.

Activation equalization (as in SmoothQuant) quantizes channel k as

    (x - mean[k]) / width[k] ** alpha

and the weights compensate. A high alpha spreads the levels evenly over the channels but makes the
weights uneven. So alpha is searched for each point, to minimise the error that both effects cause
in the layers' output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hvexport.graph.edit import sole_consumer
from hvexport.graph.ops import silu_of
from hvexport.quantize.points import QuantizationPoint
from hvexport.quantize.ranges import Criterion, Range, choose_range
from hvexport.quantize.statistics import Histogram, Statistics
from hvexport.runtime.tensor_spec import Array

WIDTH_STEPS = 8
"""Channel widths are rounded to powers of 2 ** (1 / 8), so that a table stores each in a byte."""

_ALPHAS = (0.0, 0.25, 0.5, 0.75, 1.0)
_SHARED_ALPHAS = (0.0, 0.5)  # all uses of one weight must agree, so there is no search
_FEW_ROWS, _MAX_HEADROOM = 200, 3.0
_MIN_WIDTH = 2.0**-10
# Error-compensating rounding removes about this share of the weights' rounding noise.
_WEIGHT_NOISE_LEFT = 0.5
# Below these inputs an activation's output is almost zero, so its input needs no levels there.
_DEAD_BELOW = {"Relu": 0.0, "HardSwish": -3.0, "Gelu": -4.0, "SiLU": -9.0}


@dataclass(frozen=True)
class Encoding:
    alpha: float
    shifted: bool
    range: Range
    noise: float  # predicted squared error in the layers' output, summed over its channels


@dataclass(frozen=True)
class OutputBounds:
    """The bounds of each output channel of a convolution, for integer kernels that write 8 bits."""

    low: Array
    high: Array
    noise: float


@dataclass(frozen=True)
class Summary:
    """Everything needed to quantize one point, except the covariance that improves its rounding."""

    mean: Array
    width: Array  # of each channel, as a share of the widest
    unsigned: list[Encoding]  # the best with and without scaling, and with and without centring
    signed: list[Encoding]  # the same, with levels symmetric around zero
    output: OutputBounds | None

    def shift(self, encoding: Encoding) -> Array:
        return self.mean * np.float32(encoding.shifted)

    def scale(self, encoding: Encoding) -> Array:
        return self.width ** np.float32(encoding.alpha)


def summarize(
    point: QuantizationPoint,
    statistics: Statistics,
    criterion: Criterion,
    equalize: bool,
    uses: Sequence[Statistics],
) -> Summary:
    """`uses` holds the statistics of each point with these weights, including this one."""
    histogram, histograms = statistics.inputs, [use.inputs for use in uses]
    mean, width = histogram.mean.bfloat16().float(), _widths(histograms, [0, 1])
    search = _Search(point, histogram, histograms, mean, criterion)
    kinds = [(0.0, False)]
    if equalize:
        shifts = (False,) if point.layers[0].is_padded else (False, True)
        alphas = _ALPHAS if len(uses) == 1 else _SHARED_ALPHAS
        kinds = [(alpha, shifted) for shifted in shifts for alpha in alphas]
    trials = {kind: search.held_out(*kind) for kind in kinds}
    best = {(kind[0] > 0, kind[1]): kind for kind in sorted(kinds, key=lambda k: -trials[k][1])}
    # A tensor with one row per image, such as a class token, shows little of its tails.
    headroom = min(1 + _FEW_ROWS * len(mean) / float(search.counts.sum()), _MAX_HEADROOM)
    unsigned, signed = [], []
    for alpha, shifted in sorted(best.values()):
        fit = partial(search.fit, width**alpha, shifted, search.counts.sum(0))
        asymmetric, fitted = fit(symmetric=False)
        symmetric_range, fitted_signed = fit(symmetric=True)
        needed, noise = trials[alpha, shifted]
        # Channel scales fitted to the calibration images can overflow on other images, so keep the
        # range that the held-out images needed.
        low = headroom * min(asymmetric.low, needed.low)
        high = headroom * max(asymmetric.high, needed.high)
        reach, unseen = max(headroom * symmetric_range.high, -low, high), max(noise - fitted, 0)
        noise, noise_signed = (headroom**2 * (own + unseen) for own in (fitted, fitted_signed))
        unsigned.append(Encoding(alpha, shifted, Range(low, high), noise))
        signed.append(Encoding(alpha, shifted, Range(-reach, reach), noise_signed))
    output = None if statistics.outputs is None else _output(point, statistics.outputs, criterion)
    return Summary(mean.numpy(), width.numpy(), unsigned, signed, output)


class _Search:
    def __init__(
        self,
        point: QuantizationPoint,
        histogram: Histogram,
        uses: Sequence[Histogram],
        mean: Tensor,
        criterion: Criterion,
    ) -> None:
        self._uses = uses
        self._histogram, self._mean, self._criterion = histogram, mean, criterion
        used = histogram.counts.sum(0).nonzero(as_tuple=True)
        self._channel, self._values = used[0], histogram.values[used]
        self.counts = histogram.counts[:, used[0], used[1]]
        groups = point.layers[0].groups
        stacked = torch.from_numpy(np.concatenate([layer.weight for layer in point.layers]))
        weights = stacked.reshape(groups, -1, stacked.shape[1], stacked[0, 0].numel())
        self._peaks, self._taps = weights.abs().amax(3), weights.shape[3]
        self._energy = weights.square().sum((1, 3)).ravel()
        total = self.counts.sum(0)
        squares = total * (self._values - mean[self._channel]).square()
        self._variance = torch.bincount(self._channel, squares) * len(mean) / total.sum()

    def held_out(self, alpha: float, shifted: bool) -> tuple[Range, float]:
        """The range and noise on each half of the images with scales from the other, averaged."""
        halves = [half for half in (0, 1) if self.counts[half].any()]
        fits = [
            self.fit(_widths(self._uses, [fit]) ** alpha, shifted, self.counts[test])
            for fit, test in zip(halves, halves[::-1], strict=True)
        ]
        bottom, top, noise = np.mean([(r.low, r.high, n) for r, n in fits], axis=0).tolist()
        return Range(bottom, top), noise

    def fit(
        self, scale: Tensor, shifted: bool, counts: Tensor, symmetric: bool = False
    ) -> tuple[Range, float]:
        shift, channel = self._mean * shifted, self._channel
        whole = Range(
            float(((self._histogram.low.amin(0) - shift) / scale).min()),
            float(((self._histogram.high.amax(0) - shift) / scale).max()),
        )
        importance = self._energy * scale.square() * len(scale) / counts.sum()
        values = (self._values - shift[channel]) / scale[channel]
        chosen, noise = choose_range(
            values, counts * importance[channel], whole, symmetric, self._criterion
        )
        grouped = scale.view(len(self._peaks), 1, -1)
        steps = (self._peaks * grouped).amax(2) / 127
        spread = (self._variance / scale.square()).view(len(steps), -1).sum(1) * self._taps
        return chosen, noise + _WEIGHT_NOISE_LEFT * float(steps.square().sum(1) @ spread) / 12


def _widths(uses: Sequence[Histogram], halves: list[int]) -> Tensor:
    """Each channel's share of the widest, in the use where that share is largest."""
    width = torch.stack([use.high[halves].amax(0) - use.low[halves].amin(0) for use in uses])
    shares = (width / width.amax(1, keepdim=True).clamp(min=1e-30)).amax(0).clamp(min=_MIN_WIDTH)
    widths: Tensor = 2 ** ((shares.log2() * WIDTH_STEPS).ceil() / WIDTH_STEPS)
    return widths


def _output(point: QuantizationPoint, histogram: Histogram, criterion: Criterion) -> OutputBounds:
    output = point.layers[0].output
    after = sole_consumer(output)
    activation = "SiLU" if silu_of(output) else after.op_type if after else ""
    floor = _DEAD_BELOW.get(activation, -torch.inf)
    counts = histogram.counts.sum(0)
    whole = Range(max(float(histogram.low.min()), floor), float(histogram.high.max()))
    weights = counts * len(counts) / counts.sum()
    chosen, noise = choose_range(
        histogram.values.clamp(min=floor), weights, whole, False, criterion
    )
    low, high = (
        bound.clamp(chosen.low, chosen.high).bfloat16().float().numpy()
        for bound in (histogram.low.amin(0), histogram.high.amax(0))
    )
    return OutputBounds(low, high, noise)
