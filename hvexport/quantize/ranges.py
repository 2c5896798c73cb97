"""Chooses the range that a tensor's 256 quantization levels cover, from weighted values."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

Method = Literal["error", "minmax", "percentile", "entropy"]


@dataclass(frozen=True)
class Criterion:
    method: Method = "error"
    clipping_weight: float = 32.0
    """Weights clipping above its squared error, since it is biased and hits the largest signals."""


_PERCENTILE = 0.9999
_GRID = 2048
_SHARES = 2 ** -torch.linspace(0, 5, 41)


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def levels(self) -> tuple[np.float32, np.uint8]:
        """The scale and zero point for uint8."""
        step = max(self.high - self.low, 1e-20) / 255
        return np.float32(step), np.uint8(round(-self.low / step))


def choose_range(
    values: Tensor, weights: Tensor, whole: Range, symmetric: bool, criterion: Criterion
) -> tuple[Range, float]:
    """The range, and the weighted sum of squared errors that it causes.

    `whole` spans every value seen, of which `values` may be a sample.
    """
    low, high = min(whole.low, 0.0), max(whole.high, 0.0)
    if symmetric:
        low, high = -max(-low, high), max(-low, high)
    if low == high:
        return Range(-1.0, 1.0), 0.0
    grid = torch.linspace(low, high, _GRID)
    bins = ((values - low) * ((_GRID - 1) / (high - low))).round_().clamp_(0, _GRID - 1).long()
    mass = torch.bincount(bins.ravel(), weights.ravel(), _GRID).float()
    lows, highs = low * _SHARES, high * _SHARES
    below = (lows[:, None] - grid).clamp(min=0).square() @ mass
    above = (grid - highs[:, None]).clamp(min=0).square() @ mass
    rounding = ((highs - lows[:, None]) / 255).square() / 12 * mass.sum()
    errors = rounding + criterion.clipping_weight * (below[:, None] + above)
    if criterion.method == "minmax":
        first = second = 0
    elif criterion.method == "percentile":
        tail = (1 - _PERCENTILE) * mass.sum()
        first = int(((grid < lows[:, None]).float() @ mass <= tail).sum()) - 1
        second = int(((grid > highs[:, None]).float() @ mass <= tail).sum()) - 1
    elif criterion.method == "entropy":
        first = second = _least_divergent(
            grid, mass, lows if symmetric else lows[0].expand(len(lows)), highs
        )
        if not symmetric:
            first = _least_divergent(grid, mass, lows, highs[second].expand(len(lows)))
    elif symmetric:
        first = second = int(errors.diagonal().argmin())
    else:
        first, second = divmod(int(errors.argmin()), len(highs))
    if symmetric:
        first = second = min(first, second)
    return Range(float(lows[first]), float(highs[second])), float(errors[first, second])


def _least_divergent(grid: Tensor, mass: Tensor, lows: Tensor, highs: Tensor) -> int:
    """The range whose levels lose the least information (Migacz, 2017)."""
    divergences: list[Tensor] = []
    for low, high in zip(lows, highs, strict=True):
        inside = (grid >= low) & (grid <= high)
        if inside.sum() < 256 and divergences:
            break
        kept = mass[inside]
        clipped = kept.clone()
        clipped[0] += mass[grid < low].sum()
        clipped[-1] += mass[grid > high].sum()
        level, used = torch.arange(len(kept)) * 256 // len(kept), (clipped > 0).float()
        shared = torch.bincount(level, kept) / torch.bincount(level, used).clamp(min=1)
        model = (shared[level] * used / kept.sum().clamp(min=1e-30)).clamp(min=1e-12)
        truth = clipped / clipped.sum()
        divergences.append(torch.xlogy(truth, truth / model).sum())
    return int(torch.stack(divergences).argmin())
