"""Making the graph for a target, a precision and a tuning config, with no timing involved."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.build.datasets import Datasets
from hvexport.export.portable import Portable
from hvexport.graph.edit import KEY, module_of
from hvexport.graph.layers import layers
from hvexport.graph.shapes import infer_shapes
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions
from hvexport.quantize.assignment import PrecisionAssignment, precision_assignments
from hvexport.quantize.calibration import Calibration
from hvexport.quantize.half import LIMITS, magnitudes, to_half
from hvexport.quantize.plan import Integers
from hvexport.runtime.bundle.manifest import LayerRecord
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.memory import release_memory
from hvexport.targets.base import GRAPH, UNOPTIMIZED, Target, TuningConfig

FALLBACK_LEVEL = "retreat"
"""The key under which a candidate's `tuning` stores its fallback level."""
_RANGE_IMAGES = 200


@dataclass(frozen=True)
class Variant:
    target: Target
    precision: str
    config: TuningConfig
    fallback_level: int
    """How many times layers were returned to float, to meet the budget."""
    model: TemporaryModel
    int8_share: float = 0.0
    layers: list[LayerRecord] = field(default_factory=list)
    approximations: int = 0

    @property
    def settings(self) -> dict[str, Any]:
        return self.target.settings(self.precision, self.config)

    @property
    def tuning(self) -> dict[str, Any]:
        return {**self.config, FALLBACK_LEVEL: self.fallback_level}

    def identity(self) -> tuple[str, str]:
        """The same for two configs that give the same graph and runtime settings."""
        return self.model.digest, str(self.settings)


@dataclass
class Lowering:
    """Makes variants of one portable graph. INT8 needs a `calibration`."""

    portable: Portable
    datasets: Datasets
    options: BuildOptions
    scratch: Path
    calibration: Calibration | None = None
    _peaks: dict[Hashable, dict[str, float]] = field(default_factory=dict)

    def with_calibration(self, calibration: Calibration) -> Lowering:
        return Lowering(self.portable, self.datasets, self.options, self.scratch, calibration)

    @cached_property
    def unoptimized(self) -> TemporaryModel | CheckFailed:
        """The export with no speed rewrite, or the error that making it raised."""
        try:
            return TemporaryModel(self.portable.unoptimized(), self.scratch)
        except CheckFailed as error:
            return error

    def tuning_parameters(self, target: Target, precision: str) -> dict[str, tuple[Any, ...]]:
        own = target.tuning_parameters(precision)
        if precision == "int8" or precision in target.half_in_graph or not target.times_unoptimized:
            return own
        return {GRAPH: ("lowered", "portable", UNOPTIMIZED), **own}

    def variant(
        self, target: Target, precision: str, config: TuningConfig, fallback_level: int = 0
    ) -> Variant | None:
        """None if this fallback level leaves no layer in that precision."""
        if config.get(GRAPH) != UNOPTIMIZED:
            variant = self._make(target, precision, config, fallback_level)
        elif not isinstance(self.unoptimized, TemporaryModel):
            variant = None
        elif precision in target.half_in_graph:
            variant = self._make(target, precision, config, fallback_level, self.unoptimized)
        else:
            variant = Variant(target, precision, config, 0, self.unoptimized)
        release_memory()
        return variant

    def _make(
        self,
        target: Target,
        precision: str,
        config: TuningConfig,
        level: int,
        start: TemporaryModel | None = None,
    ) -> Variant | None:
        """In a float precision, `start` replaces the portable graph."""
        assignment, integers = None, dict[str, Integers]()
        if precision == "int8":
            assert self.calibration is not None
            assignments = precision_assignments(
                self.calibration,
                target.cost_model,
                self.options.budget.int8_error,
                config.get("depthwise", True),
            )
            if (assignment := next(islice(assignments, level, None), None)) is None:
                return None
            costs = target.cost_model
            paired = costs.sums_fours or (costs.may_saturate and not self.options.this_cpu_only)
            model, integers = self.calibration.quantized(
                assignment.encodings, assignment.approximations, paired, assignment.in_fours
            )
        elif level >= (len(LIMITS) if precision in target.half_in_graph else 1):
            return None
        else:
            model = start.load() if start else self.portable.model.clone()
        if config.get(GRAPH, "lowered") == "lowered":
            target.lower(model, config, integers)
        floats, in_fp32 = config.get("floats", precision), set[str | None]()
        if precision in target.half_in_graph:
            # Only in INT8 does the fallback level change the graph that is converted.
            graph = (target.name, *config.items(), level if assignment else None)
            floats, in_fp32 = "fp16", self._to_half(model, graph, level)
        records = (
            [] if precision in ("fp32", "bf16") else self._records(assignment, floats, in_fp32)
        )
        share, count = (
            (assignment.share, len(assignment.approximations)) if assignment else (0.0, 0)
        )
        saved = TemporaryModel(model, self.scratch)
        return Variant(target, precision, config, level, saved, share, records, count)

    def _to_half(self, model: ir.Model, graph: Hashable, level: int) -> set[str | None]:
        """Converts to FP16, and returns the layers that stay in FP32."""
        infer_shapes(model)
        # In a trained model, real images may give far larger activations than synthetic ones.
        unseen = self.portable.source.trained and not self.datasets.calibration_is_real
        limit = LIMITS[min(level + unseen, len(LIMITS) - 1)]
        if graph not in self._peaks:
            self._peaks[graph] = magnitudes(model, self.datasets.batches(_RANGE_IMAGES))
        return {node.metadata_props.get(KEY) for node in to_half(model, self._peaks[graph], limit)}

    def _records(
        self, assignment: PrecisionAssignment | None, floats: str, in_fp32: set[str | None]
    ) -> list[LayerRecord]:
        points = self.calibration.points if assignment and self.calibration else {}
        point_of = {layer.key: key for key, point in points.items() for layer in point.layers}
        records = []
        # The calibration's graph has each transposed convolution as a layer that INT8 can take.
        model = self.calibration.model if assignment and self.calibration else self.portable.model
        for layer in layers(model.graph):
            key = point_of.get(layer.key, "")
            overflows = not in_fp32.isdisjoint([layer.key, *_unoptimized_keys(layer.key)])
            precision = "fp32" if overflows or floats == "int8" else floats
            if assignment and key in assignment.encodings:
                precision = "int8"
            error = assignment.errors.get(key) if assignment else None
            records.append(LayerRecord(_module(layer.node, layer.key), precision, error))
        return records


def _unoptimized_keys(key: str) -> list[str]:
    """The layers that a rewrite split or merged to make this one."""
    return [part.partition("[")[0] for part in key.split("+")]


def _module(node: ir.Node, key: str) -> str:
    """The module's name, with the slice of its outputs if a rewrite split the layer."""
    part = "[" + key.partition("[")[2].partition("+")[0] if "[" in key else ""
    return module_of(node) + part if module_of(node) else key
