"""Summarises a tensor in a few numbers, from which its distance to another can be estimated."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hvexport.runtime.records import significant
from hvexport.runtime.tasks.output_error import channel_axes, fp32_scales
from hvexport.runtime.tensor_spec import Array

_FINGERPRINT_SIZE = 32
_MOST_CHANNELS = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass
class Fingerprint:
    """A tensor's values, given seeded signs and summed into a few bins (a count sketch).

    Every value counts, and two fingerprints are about as far apart as their tensors are.
    """

    norm: float
    bins: list[float]

    @classmethod
    def of(cls, tensor: Array, digits: int = 8) -> Fingerprint:
        values = np.nan_to_num(tensor.astype(np.float64).ravel(), posinf=0, neginf=0)
        bins: Array = values
        if len(values) > _FINGERPRINT_SIZE:
            draws = np.random.RandomState(0).randint(
                0, 2 * _FINGERPRINT_SIZE, len(values), dtype=np.int32
            )
            bins = np.bincount(draws // 2, values * (1 - 2 * (draws % 2)), _FINGERPRINT_SIZE)
        return cls(
            significant(np.square(values).sum() ** 0.5, 8),
            [significant(value, digits) for value in bins],
        )

    def distance(self, now: Fingerprint) -> float:
        """An estimate of the relative error between the two tensors."""
        if len(now.bins) != len(self.bins):
            return np.inf
        return float(np.linalg.norm(np.subtract(now.bins, self.bins)) / (self.norm or 1))


@dataclass
class OutputFingerprint:
    """An output over several inputs, measured as `OutputError` measures it.

    Each channel is divided by its deviation before it is binned. An integer is replaced by a
    point on a circle, so that the distance estimates the fraction of values that differ.
    """

    axis: int
    scales: str
    """For each channel, the power of two nearest its deviation, as one signed byte in base64."""
    bins: list[float]

    @classmethod
    def of(cls, outputs: Sequence[Array]) -> OutputFingerprint:
        values = _joined(outputs)
        options = []
        for axis in channel_axes(values) if outputs[0].dtype.kind == "f" else ():
            exponents = np.log2(fp32_scales(values, axis).clip(2.0**-120, 2.0**120)).round()
            if len(exponents) <= _MOST_CHANNELS:
                options.append((np.ptp(exponents), axis, exponents))
        whole = np.log2([max(float(values.std()), 2.0**-120)]).round()
        _, axis, exponents = max(options, key=lambda option: option[0], default=(0, -1, whole))
        scales = base64.b64encode(exponents.astype(np.int8).tobytes()).decode()
        return cls(axis, scales, cls(axis, scales, [])._bins(outputs))

    def error(self, outputs: Sequence[Array]) -> float:
        """An estimate of the error of `outputs` against those that gave this fingerprint."""
        bins, count = self._bins(outputs), sum(output.size for output in outputs)
        if len(bins) != len(self.bins):
            return np.inf
        mean_square = float(np.square(np.subtract(bins, self.bins)).sum()) / max(count, 1)
        return mean_square**0.5 if outputs[0].dtype.kind == "f" else mean_square

    def _bins(self, outputs: Sequence[Array]) -> list[float]:
        values = _joined(outputs)
        if outputs[0].dtype.kind != "f":
            # Each integer becomes a point on a circle, and two such points lie about 1 apart.
            angles = values * (2 * np.pi * _GOLDEN_RATIO)
            return Fingerprint.of(np.stack([np.cos(angles), np.sin(angles)]) / 2**0.5, 12).bins
        scales = 2.0 ** np.frombuffer(base64.b64decode(self.scales), np.int8)
        channels_last = np.moveaxis(values, self.axis, -1) if values.ndim > 1 else values
        if len(scales) not in (1, channels_last.shape[-1]):
            return []
        return Fingerprint.of(channels_last / scales, 12).bins


def _joined(outputs: Sequence[Array]) -> Array:
    """Joins along the first axis, so that outputs may differ in length, as detections do."""
    arrays = [np.atleast_1d(output) for output in outputs]
    if len({array.shape[1:] for array in arrays}) > 1:
        arrays = [array.ravel() for array in arrays]
    return np.nan_to_num(np.concatenate(arrays).astype(np.float64), posinf=0, neginf=0)
