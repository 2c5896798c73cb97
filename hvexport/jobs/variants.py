"""Making one graph for a target, a precision and a form. Nothing here depends on a timing."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.graph.drafts import Draft
from hvexport.graph.edit import KEY, module_of
from hvexport.graph.layers import layers
from hvexport.graph.shapes import infer_shapes
from hvexport.jobs.build_options import BuildOptions
from hvexport.jobs.evidence import Evidence, probe_input
from hvexport.jobs.portable import Portable
from hvexport.quantize.calibration import Calibration, Techniques, calibrate
from hvexport.quantize.half import LIMITS, magnitudes, to_half
from hvexport.quantize.placement import Placement, placements
from hvexport.quantize.plan import Integers
from hvexport.quantize.probe import check_probe, probe_activations
from hvexport.quantize.table import restore
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.manifest import LayerRecord
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log, track
from hvexport.targets import Form, Target

GRAPH = "graph"
"""The knob that every float precision has: `lowered`, `portable`, or the `plain` export."""

_PROBES = {"normal": 4, "high": 16}
_PROBE_MULTIPLY_ADDS = 2e12  # ranking runs the model once a site and probe, so large ones get fewer
_RANGE_PHOTOS = 200


@dataclass(frozen=True)
class Variant:
    target: Target
    precision: str
    form: Form
    retreat: int
    """How many steps it has taken towards float, to hold the budget."""
    draft: Draft
    int8_share: float = 0.0
    layers: list[LayerRecord] = field(default_factory=list)
    stand_ins: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        stock = self.form.get(GRAPH) == "plain" and self.target.name == "onnxruntime"
        return {} if stock else self.target.settings(self.precision, self.form)

    @property
    def tuning(self) -> dict[str, Any]:
        return {**self.form, "retreat": self.retreat}


class Workshop:
    def __init__(
        self, portable: Portable, evidence: Evidence, options: BuildOptions, scratch: Path
    ) -> None:
        self.portable, self.evidence, self.options = portable, evidence, options
        self.notes: list[str] = []
        self._scratch = scratch
        self._peaks: dict[tuple[str, int | None], dict[str, float]] = {}
        self._calibration: Calibration | None = None

    @cached_property
    def _plain(self) -> Draft | None:
        try:
            return Draft(self.portable.plain().model, self._scratch)
        except CheckFailed as error:
            self.notes.append(f"the plain export is wrong, so it was not timed: {error}")
            return None

    @property
    def calibration(self) -> Calibration:
        self._calibration = self._calibration or self._calibrate()
        return self._calibration

    def drop_statistics(self) -> None:
        """For when every INT8 graph is made. What a table holds stays."""
        if self._calibration:
            self._calibration.drop_statistics()

    def _calibrate(self) -> Calibration:
        model, evidence = self.portable.model, self.evidence
        if evidence.table is not None:
            calibration, unknown = restore(evidence.table, model)
            if evidence.table.probe:
                feeds = probe_input(self.portable.source)
                check_probe(
                    evidence.table.probe, probe_activations(model, calibration.sites, feeds)
                )
            if self.options.exact_activations:
                calibration.stand_ins.clear()
            self.notes.append(
                "built from a table: weights are rounded to the nearest, not to cancel on photos"
            )
            if unknown:
                self.notes.append(
                    f"{len(unknown)} layers, such as {unknown[0]}, are not in the table as they "
                    "are now, and stay in float: calibrate again on photos"
                )
            return calibration
        log.info("calibrating on %d inputs", len(evidence.learning))
        found = list(layers(model.graph))
        work = len(found) * sum(layer.multiply_adds for layer in found) + 1
        probes = _PROBES[self.options.effort]
        probes = max(min(probes, int(_PROBE_MULTIPLY_ADDS / 4 * probes / work)), probes // 2)
        total = -(-len(evidence.learning) // evidence.batch)
        return calibrate(
            model,
            track(evidence.batches(), "calibrating", total),
            list(evidence.batches(4 * probes)),
            Techniques(self.options.ranges, stand_ins=not self.options.exact_activations),  # type: ignore[arg-type]
            self.portable.source.scores,
        )

    def knobs(self, target: Target, precision: str) -> dict[str, tuple[Any, ...]]:
        knobs = target.knobs(precision)
        if precision == "int8" or precision in target.half_in_graph or not knobs:
            return knobs
        return {GRAPH: ("lowered", "portable", "plain"), **knobs}

    def variant(
        self, target: Target, precision: str, form: Form, retreat: int = 0
    ) -> Variant | None:
        """None where there is no such step: nothing would be left in that precision."""
        if form.get(GRAPH) == "plain":
            variant = Variant(target, precision, form, 0, self._plain) if self._plain else None
        else:
            variant = self._make(target, precision, form, retreat)
        release_memory()
        return variant

    def _make(self, target: Target, precision: str, form: Form, retreat: int) -> Variant | None:
        placement, integers = None, dict[str, Integers]()
        if precision == "int8":
            placement = next(islice(self._placements(target, form), retreat, None), None)
            if placement is None:
                return None
            paired = target.rules.may_saturate and not self.options.this_cpu_only
            model, integers = self.calibration.quantized(
                placement.encodings, placement.stand_ins, paired
            )
        elif retreat >= (len(LIMITS) if precision in target.half_in_graph else 1):
            return None
        else:
            model = self.portable.model.clone()
        if form.get(GRAPH, "lowered") == "lowered":
            target.lower(model, form, integers)
        floats, in_fp32 = form.get("floats", precision), set[str | None]()
        if precision in target.half_in_graph:
            # Only in INT8 does a retreat change the graph that is converted.
            graph = (target.name, retreat if placement else None)
            floats, in_fp32 = "fp16", self._halve(model, graph, retreat)
        records = [] if precision in ("fp32", "bf16") else self._records(placement, floats, in_fp32)
        share, stand_ins = (placement.share, len(placement.stand_ins)) if placement else (0.0, 0)
        draft = Draft(model, self._scratch)
        return Variant(target, precision, form, retreat, draft, share, records, stand_ins)

    def _placements(self, target: Target, form: Form) -> Iterator[Placement]:
        limit = self.options.budget.int8_error
        return placements(self.calibration, target.rules, limit, form.get("depthwise", True))

    def _halve(
        self, model: ir.Model, graph: tuple[str, int | None], retreat: int
    ) -> set[str | None]:
        """Converts to FP16, and returns the layers that stay in FP32."""
        infer_shapes(model)
        # Real photos may drive a trained model much harder than synthetic images do.
        blind = self.portable.source.trained and not self.evidence.photos_to_learn
        limit = LIMITS[min(retreat + blind, len(LIMITS) - 1)]
        if graph not in self._peaks:
            self._peaks[graph] = magnitudes(model, self.evidence.batches(_RANGE_PHOTOS))
        return {node.metadata_props.get(KEY) for node in to_half(model, self._peaks[graph], limit)}

    def _records(
        self, placement: Placement | None, floats: str, in_fp32: set[str | None]
    ) -> list[LayerRecord]:
        sites = self.calibration.sites if placement else {}
        site_of = {layer.key: key for key, site in sites.items() for layer in site.layers}
        records = []
        for layer in layers(self.portable.model.graph):
            key = site_of.get(layer.key, "")
            precision = "fp32" if layer.key in in_fp32 or floats == "int8" else floats
            if placement and key in placement.encodings:
                precision = "int8"
            error = placement.errors.get(key) if placement else None
            records.append(LayerRecord(_module(layer.node, layer.key), precision, error))
        return records


def _module(node: ir.Node, key: str) -> str:
    """The module, with the part of its outputs if it was split."""
    part = "[" + key.partition("[")[2].partition("+")[0] if "[" in key else ""
    return module_of(node) + part if module_of(node) else key
