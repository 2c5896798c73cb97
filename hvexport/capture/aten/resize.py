"""`interpolate`, in every mode.

The common cases become one Resize. In the rest, runtimes differ in their rounding and weights, so
the weights along each axis are taken from PyTorch itself, by resizing an identity matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from hvexport.capture.aten.call import Call, Size, rank, translates
from hvexport.rewrites.exact import axes
from hvexport.runtime.tensor_spec import Array

_NEAREST = [
    f"{stem}{n}d.vec" for stem in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"
]
_LINEAR = [f"upsample_{stem}d.vec" for stem in ("linear1", "bilinear2", "trilinear3", "bicubic2")]
_ANTIALIASED = [
    f"{name}.vec"
    for name in (f"_upsample_{stem}2d_aa" for stem in ("bilinear", "bicubic", "lanczos"))
    if hasattr(torch.ops.aten, name)  # older releases of torch have no Lanczos filter
]


@dataclass(frozen=True)
class Span:
    """One resized axis."""

    axis: int
    old: int
    new: int
    scale: float | None


def _spans(op: Call, x: ir.Value, scales: Sequence[float] | None) -> list[Span] | None:
    before, after = axes.static_sizes(x, 2), op.result.shape[2:]
    if before is None or not all(isinstance(size, int) for size in after):
        return None
    given: Sequence[float | None] = [None] * len(before) if scales is None else scales
    sizes = zip(before, after, given, strict=True)
    return [Span(axis, *span) for axis, span in enumerate(sizes, -len(before))]


def _weights(op: Call, spans: list[Span], probed: Span, *corners: bool) -> Array:
    # PyTorch just copies the input if no axis changes size, so in the probe each other axis must
    # change size if it does in the real call.
    others = [Span(s.axis, 2, 4, 2.0) if s.old != s.new else Span(s.axis, 2, 2, 1.0) for s in spans]
    others[probed.axis] = probed
    shape = [probed.old if span is probed else 1 for span in others]
    identity = torch.eye(probed.old, dtype=torch.float32).reshape(1, probed.old, *shape)
    identity = identity.expand(1, probed.old, *(span.old for span in others)).contiguous()
    if probed.scale is None:
        resized = op.target(identity, [span.new for span in others], *corners, None)
    else:
        resized = op.target(identity, None, *corners, [span.scale for span in others])
    weights: Array = resized[0, :, *(slice(None) if s is probed else 0 for s in others)].numpy().T
    return weights


def _resampled(op: Call, x: ir.Value, spans: list[Span], *corners: bool) -> ir.Value:
    for span in sorted(spans, key=lambda span: span.new / span.old):  # shrink first
        x = axes.resample(op, x, span.axis, _weights(op, spans, span, *corners))
    return op("Identity", x)


def _resize(
    op: Call, x: ir.Value, sizes: Sequence[Size] | None, scales: Sequence[float] | None, **how: Any
) -> ir.Value:
    if sizes is None:
        assert scales is not None
        factors = op("Constant", value=ir.tensor(np.array([1, 1, *scales], np.float32)))
        return op("Resize", x, None, factors, **how)
    return op("Resize", x, None, None, op.vector([op.size(x, 0), op.size(x, 1), *sizes]), **how)


def _whole_factors(spans: list[Span]) -> list[float] | None:
    whole = all(s.new % s.old == 0 and s.scale in (None, s.new / s.old) for s in spans)
    return [span.new / span.old for span in spans] if whole else None


@translates(*_NEAREST)
def nearest(
    op: Call, x: ir.Value, sizes: Sequence[Size] | None, scales: Sequence[float] | None
) -> ir.Value:
    spans = _spans(op, x, scales)
    factors = _whole_factors(spans) if spans else scales
    # Runtimes multiply by a rounded reciprocal, which is exact only for a power of two.
    if factors and all(factor in (1, 2, 4, 8, 16, 32) for factor in factors) and rank(x) == 4:
        how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return _resize(op, x, None, factors, mode="nearest", **how)
    if spans:
        return _resampled(op, x, spans)
    y = x
    for i in range(rank(x) - 2):
        old, single = op.size(x, i + 2), int(ir.DataType.FLOAT)
        length = op("Cast", old, to=single)
        if scales:
            step = op("Cast", 1 / scales[i], to=single)
            new = op("Floor", op("Mul", length, op("Cast", float(scales[i]), to=single)))
        else:
            assert sizes is not None
            new = op("Cast", sizes[i], to=single)
            step = op("Div", length, new)
        positions = op("Cast", op("Range", 0, op("Cast", new, to=ir.DataType.INT64), 1), to=single)
        if "exact" in op.target.name():
            positions = op("Add", positions, op("Cast", 0.5, to=single))
        index = op("Cast", op("Floor", op("Mul", positions, step)), to=ir.DataType.INT64)
        y = op("Gather", y, op("Min", index, op("Sub", old, 1)), axis=i + 2)
    return y


@translates(*_LINEAR, *_ANTIALIASED)
def interpolate(
    op: Call,
    x: ir.Value,
    sizes: Sequence[Size] | None,
    corners: bool,
    scales: Sequence[float] | None,
) -> ir.Value:
    spans, antialiased = _spans(op, x, scales), "_aa" in op.target.name()
    if spans is None and antialiased:
        raise NotImplementedError("antialiasing needs a fixed size, since only one target has it")
    if spans:
        consistent = corners or all(s.scale is None or s.old * s.scale == s.new for s in spans)
        if antialiased or not consistent or rank(x) != 4 or min(s.new for s in spans) == 1:
            return _resampled(op, x, spans, corners)
        scales = _whole_factors(spans)
        sizes = None if scales else [span.new for span in spans]
    how: dict[str, Any] = {"mode": "cubic" if "cubic" in op.target.name() else "linear"}
    how["coordinate_transformation_mode"] = "align_corners" if corners else "half_pixel"
    return _resize(op, x, sizes, scales, **how)
