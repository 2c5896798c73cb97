"""Detects that a calibration table was made for a model with different activations.

The weights' hash cannot detect a change in the model's code. So a table records statistics of each
quantized tensor on one seeded image, and a build that uses the table compares them with its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.quantize.points import QuantizationPoint
from hvexport.runtime.errors import InputError
from hvexport.runtime.records import significant

STALE_TABLE_HINT = "if the model's code has changed since the table was made, calibrate again"
# At a different image size the statistics are only similar, not equal.
_TOLERANCE, _TOLERANCE_AT_ANOTHER_SIZE = 0.02, 1.0


@dataclass
class Probe:
    size: list[int]
    """The last two axes of the first input."""
    tensors: dict[str, tuple[float, float, float]]
    """For each layer's input: its root mean square, its mean, and a signed sum of channel means."""


def probe_activations(
    model: ir.Model, points: Mapping[str, QuantizationPoint], feeds: Feeds
) -> Probe:
    arrays = Evaluator(model, [point.input for point in points.values()])(feeds) if points else []
    tensors = {}
    for (key, point), array in zip(points.items(), arrays, strict=True):
        if not array.size:
            continue
        rows = np.moveaxis(array, point.channel_axis, -1).reshape(-1, point.channels)
        means = rows.mean(0, np.float64)
        signs = np.random.RandomState(0).choice([-1, 1], len(means)) / np.sqrt(len(means))
        rms = np.sqrt(np.square(rows).mean(dtype=np.float64))
        tensors[key] = (significant(rms), significant(means.mean()), significant(means @ signs))
    return Probe(list(next(iter(feeds.values())).shape[-2:]), tensors)


def check_probe(stored: Probe, now: Probe) -> None:
    same_size = stored.size == now.size
    for key in (key for key in now.tensors if key in stored.tensors):
        before, after = np.array(stored.tensors[key]), np.array(now.tensors[key])
        change = np.abs(after - before)[: 3 if same_size else 2].max()
        tolerance = _TOLERANCE if same_size else _TOLERANCE_AT_ANOTHER_SIZE
        if change > tolerance * min(before[0], after[0]):
            raise InputError(
                f"the calibration table was made for other activations: from {key} on, the model "
                "computes other values with the same weights, so its code or its arguments have "
                "changed. Calibrate again on images"
            )
