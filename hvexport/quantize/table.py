"""Calibration tables: what rebuilding an INT8 model needs, without the photos."""

import base64
import binascii
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Array
from hvexport.graph.layers import Layer
from hvexport.quantize.activations import StandIn, find_activations
from hvexport.quantize.calibration import Calibration
from hvexport.quantize.curves import CURVES, lower_bounds
from hvexport.quantize.encodings import WIDTH_STEPS, Encoding, OutputBounds, Summary
from hvexport.quantize.probe import Probe
from hvexport.quantize.ranges import Range
from hvexport.quantize.sites import Site, find_sites
from hvexport.runtime.errors import InputError
from hvexport.runtime.records import from_json, read_versioned, significant, to_json

FORMAT, FORMAT_VERSION = "hvexport-calibration", 2

_Row = tuple[float, bool, float, float, float]  # an encoding: strength, shifted, low, high, noise


@dataclass
class _Entry:
    norm: float
    """Of the weights as rewritten. Another norm means that the layer now reads another tensor."""
    gain: float
    mean: str
    width: str
    unsigned: list[_Row]
    signed: list[_Row]
    output: tuple[str, str, float] | None = None


@dataclass
class _Curves:
    norm: float
    """Of the weights of the layer before the activation."""
    stand_ins: list[tuple[str, list[float], float]]  # curve, figures, error


@dataclass
class Table:
    model: str
    weights_hash: str
    preprocessing: list[float]
    layers: dict[str, _Entry]
    retreats: dict[str, int] = field(default_factory=dict)
    activations: dict[str, _Curves] = field(default_factory=dict)
    probe: Probe | None = None


def table_text(
    calibration: Calibration, model: str, weights_hash: str, scaling: list[float], probe: Probe
) -> str:
    """One line a layer or activation. `scaling` is the preprocessing's mean and deviation."""
    entries = {key: _entry(calibration, key) for key in calibration.sites}
    curves = {key: _curves(calibration, key) for key in calibration.stand_ins}
    table = to_json(
        Table(model, weights_hash, scaling, entries, calibration.retreats, curves, probe)
    )
    parts = {name: table.pop(name) for name in ("layers", "activations")}
    text = json.dumps({"format": FORMAT, "format_version": FORMAT_VERSION} | table)[:-1]
    for name, part in parts.items():
        lines = (
            f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in part.items()
        )
        text += f', "{name}": {{\n' + ",\n".join(lines) + "\n}"
    return text + "}\n"


def read_table(path: Path, weights_hash: str, scaling: list[float]) -> Table:
    table = from_json(Table, read_versioned(path, FORMAT, FORMAT_VERSION), str(path))
    if table.weights_hash != weights_hash:
        raise InputError(
            f"{path} was made for other weights (of {table.model}): calibrate these on photos"
        )
    if len(scaling) != len(table.preprocessing) or not np.allclose(scaling, table.preprocessing):
        raise InputError(f"{path} was made with another mean or std: calibrate again on photos")
    return table


def restore(table: Table, model: ir.Model) -> tuple[Calibration, list[str]]:
    """The calibration, and the layers that the table does not describe, which stay in float."""
    calibration, unknown = Calibration(model, {}, {}, retreats=dict(table.retreats)), []
    for site in find_sites(model.graph):
        entry = table.layers.get(site.key)
        if entry is None or not _describes(entry.norm, site.layers):
            unknown.append(site.key)
            continue
        try:
            calibration.summaries[site.key] = _summary(entry, site)
        except (binascii.Error, ValueError) as error:
            raise InputError(f"the table is damaged at {site.key}: {error}") from error
        calibration.sites[site.key], calibration.gains[site.key] = site, entry.gain
    for activation in find_activations(model.graph):
        key, curves = activation.key, table.activations.get(activation.key)
        if curves is not None and _describes(curves.norm, [activation.layer]):
            calibration.activations[key] = activation
            calibration.stand_ins[key] = [
                _stand_in(key, *row) for row in curves.stand_ins if row[0] in CURVES
            ]
    return calibration, unknown


def _describes(norm: float, layers: Iterable[Layer]) -> bool:
    return bool(np.isclose(norm, _norm(layers), rtol=1e-3, atol=0))


def _norm(layers: Iterable[Layer]) -> float:
    return float(sum(np.square(layer.weight).sum(dtype=np.float64) for layer in layers) ** 0.5)


def _curves(calibration: Calibration, key: str) -> _Curves:
    rows = [(s.curve, list(s.figures), significant(s.error)) for s in calibration.stand_ins[key]]
    return _Curves(significant(_norm([calibration.activations[key].layer])), rows)


def _stand_in(key: str, curve: str, figures: list[float], error: float) -> StandIn:
    bounds, given = np.array([*lower_bounds(curve), 0]), np.array([*figures, error])
    if len(given) != len(bounds) or not (np.isfinite(given) & (given >= bounds)).all():
        raise InputError(f"the table is damaged at {key}: its curve makes no sense")
    return StandIn(curve, tuple(figures), error)


def _entry(calibration: Calibration, key: str) -> _Entry:
    summary = calibration.summaries[key]
    unsigned, signed = (
        [
            (
                e.strength,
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
        significant(_norm(calibration.sites[key].layers)),
        significant(calibration.gains[key]),
        _packed(summary.mean),
        base64.b64encode(steps.tobytes()).decode(),
        unsigned,
        signed,
        (_packed(output.low), _packed(output.high), significant(output.noise)) if output else None,
    )


def _summary(entry: _Entry, site: Site) -> Summary:
    steps = np.frombuffer(base64.b64decode(entry.width), np.uint8).reshape(site.channels)
    unsigned, signed = (
        [Encoding(a, shifted, Range(low, high), noise) for a, shifted, low, high, noise in rows]
        for rows in (entry.unsigned, entry.signed)
    )
    sound = all(-np.inf < e.range.low <= 0 <= e.range.high < np.inf for e in unsigned + signed)
    if not unsigned or not signed or not sound or site.is_conv != bool(entry.output):
        raise ValueError("its ranges make no sense")
    output = None
    if entry.output:
        low, high = (_unpacked(text, len(site.layers[0].weight)) for text in entry.output[:2])
        output = OutputBounds(low, high, entry.output[2])
    width = (2.0 ** (steps / -WIDTH_STEPS)).astype(np.float32)
    return Summary(_unpacked(entry.mean, site.channels), width, unsigned, signed, output)


def _packed(array: Array) -> str:
    """As bfloat16, to which calibration has already rounded these figures."""
    return base64.b64encode((array.view(np.uint32) >> 16).astype("<u2").tobytes()).decode()


def _unpacked(text: str, count: int) -> Array:
    halves = np.frombuffer(base64.b64decode(text), "<u2").reshape(count)
    return (halves.astype(np.uint32) << 16).view(np.float32)
