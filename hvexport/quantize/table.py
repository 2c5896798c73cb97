"""Calibration tables, which hold what is needed to rebuild an INT8 model without the images."""

import base64
import binascii
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hvexport.graph.layers import Layer
from hvexport.quantize.activations import Approximation, find_activations
from hvexport.quantize.approximations import FORMULAS, lower_bounds
from hvexport.quantize.calibration import Calibration
from hvexport.quantize.encodings import WIDTH_STEPS, Encoding, OutputBounds, Summary
from hvexport.quantize.points import QuantizationPoint, find_points, quantizable
from hvexport.quantize.probe import Probe
from hvexport.quantize.ranges import Range
from hvexport.quantize.sizes import LayerSizes, assume_sizes
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import TABLE_FORMAT
from hvexport.runtime.records import dumps_by_line, from_json, significant, stored_as, to_json
from hvexport.runtime.tensor_spec import Array

_Row = tuple[float, bool, float, float, float]  # an encoding: alpha, shifted, low, high, noise


@dataclass
class _Entry:
    norm: float
    """The norm of the rewritten weights. If it differs, the layer now reads a different tensor."""
    sensitivity: float = field(metadata=stored_as("gain"))
    mean: str
    width: str
    unsigned: list[_Row]
    signed: list[_Row]
    output: tuple[str, str, float] | None = None


@dataclass
class _Approximations:
    norm: float
    """The norm of the weights of the layer before the activation."""
    approximations: list[tuple[str, list[float], float]] = field(metadata=stored_as("stand_ins"))
    """Each is a formula, its coefficients and its error."""


@dataclass
class Table:
    model: str
    weights_hash: str
    preprocessing: list[float]
    layers: dict[str, _Entry]
    fallback_levels: dict[str, int] = field(default_factory=dict, metadata=stored_as("retreats"))
    activations: dict[str, _Approximations] = field(default_factory=dict)
    probe: Probe | None = None
    sizes: LayerSizes = field(default_factory=dict)


def table_text(
    calibration: Calibration, model: str, weights_hash: str, scaling: list[float], probe: Probe
) -> str:
    """JSON with one line per layer or activation. `scaling` is the preprocessing mean and std."""
    entries = {key: _entry(calibration, key) for key in calibration.points}
    activations = {key: _approximations(calibration, key) for key in calibration.approximations}
    levels, sizes = calibration.fallback_levels, calibration.sizes
    table = to_json(Table(model, weights_hash, scaling, entries, levels, activations, probe, sizes))
    if not sizes:
        del table["sizes"]
    return dumps_by_line(TABLE_FORMAT.header | table, depth=2) + "\n"


def read_table(path: Path, weights_hash: str, scaling: list[float]) -> Table:
    table = from_json(Table, TABLE_FORMAT.read(path), str(path))
    if table.weights_hash != weights_hash:
        raise InputError(
            f"{path} was made for other weights (of {table.model}): calibrate again on images"
        )
    if len(scaling) != len(table.preprocessing) or not np.allclose(scaling, table.preprocessing):
        raise InputError(f"{path} was made with another mean or std: calibrate again on images")
    return table


def restore(table: Table, model: ir.Model) -> tuple[Calibration, list[str]]:
    """The calibration, and the layers that the table does not describe, which stay in float."""
    model = quantizable(model)
    assume_sizes(model.graph, table.sizes)
    levels, unknown = dict(table.fallback_levels), []
    calibration = Calibration(model, {}, {}, fallback_levels=levels, sizes=table.sizes)
    for point in find_points(model.graph):
        entry = table.layers.get(point.key)
        if entry is None or not _describes(entry.norm, point.layers):
            unknown.append(point.key)
            continue
        try:
            calibration.summaries[point.key] = _summary(entry, point)
        except (binascii.Error, ValueError) as error:
            raise InputError(f"the table is damaged at {point.key}: {error}") from error
        calibration.points[point.key], calibration.sensitivities[point.key] = (
            point,
            entry.sensitivity,
        )
    for activation in find_activations(model.graph):
        key, stored = activation.key, table.activations.get(activation.key)
        if stored is not None and _describes(stored.norm, [activation.layer]):
            calibration.activations[key] = activation
            calibration.approximations[key] = [
                _approximation(key, *row) for row in stored.approximations if row[0] in FORMULAS
            ]
    return calibration, unknown


def _describes(norm: float, layers: Iterable[Layer]) -> bool:
    return bool(np.isclose(norm, _norm(layers), rtol=1e-3, atol=0))


def _norm(layers: Iterable[Layer]) -> float:
    return float(sum(np.square(layer.weight).sum(dtype=np.float64) for layer in layers) ** 0.5)


def _approximations(calibration: Calibration, key: str) -> _Approximations:
    rows = [
        (fitted.formula, list(fitted.coefficients), significant(fitted.error))
        for fitted in calibration.approximations[key]
    ]
    return _Approximations(significant(_norm([calibration.activations[key].layer])), rows)


def _approximation(
    key: str, formula: str, coefficients: list[float], error: float
) -> Approximation:
    bounds, given = np.array([*lower_bounds(formula), 0]), np.array([*coefficients, error])
    if len(given) != len(bounds) or not (np.isfinite(given) & (given >= bounds)).all():
        raise InputError(f"the table is damaged at {key}: its activation approximation is invalid")
    return Approximation(formula, tuple(coefficients), error)


def _entry(calibration: Calibration, key: str) -> _Entry:
    summary = calibration.summaries[key]
    unsigned, signed = (
        [
            (
                e.alpha,
                e.shifted,
                significant(e.range.low),
                significant(e.range.high),
                significant(e.noise),
            )
            for e in own
        ]
        for own in (summary.unsigned, summary.signed)
    )
    steps = np.rint(-np.log2(summary.width) * WIDTH_STEPS).astype(np.uint8)
    output = summary.output
    return _Entry(
        significant(_norm(calibration.points[key].layers)),
        significant(calibration.sensitivities[key]),
        _packed(summary.mean),
        base64.b64encode(steps.tobytes()).decode(),
        unsigned,
        signed,
        (_packed(output.low), _packed(output.high), significant(output.noise)) if output else None,
    )


def _summary(entry: _Entry, point: QuantizationPoint) -> Summary:
    steps = np.frombuffer(base64.b64decode(entry.width), np.uint8).reshape(point.channels)
    unsigned, signed = (
        [
            Encoding(alpha, shifted, Range(low, high), noise)
            for alpha, shifted, low, high, noise in rows
        ]
        for rows in (entry.unsigned, entry.signed)
    )
    valid = all(-np.inf < e.range.low <= 0 <= e.range.high < np.inf for e in unsigned + signed)
    if not unsigned or not signed or not valid or point.is_conv != bool(entry.output):
        raise ValueError("its ranges are invalid")
    output = None
    if entry.output:
        low, high = (_unpacked(text, len(point.layers[0].weight)) for text in entry.output[:2])
        output = OutputBounds(low, high, entry.output[2])
    width = (2.0 ** (steps / -WIDTH_STEPS)).astype(np.float32)
    return Summary(_unpacked(entry.mean, point.channels), width, unsigned, signed, output)


def _packed(array: Array) -> str:
    """Base64 of the values as bfloat16, to which calibration has already rounded them."""
    return base64.b64encode((array.view(np.uint32) >> 16).astype("<u2").tobytes()).decode()


def _unpacked(text: str, count: int) -> Array:
    halves = np.frombuffer(base64.b64decode(text), "<u2").reshape(count)
    return (halves.astype(np.uint32) << 16).view(np.float32)
