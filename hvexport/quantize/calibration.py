"""Calibrates a graph once, for all targets."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from hvexport.graph.evaluate import Feeds
from hvexport.graph.shapes import infer_shapes
from hvexport.quantize.activations import (
    Activation,
    Approximation,
    find_activations,
    insert_approximations,
)
from hvexport.quantize.approximations import FORMULAS, fit
from hvexport.quantize.encodings import Encoding, Summary, summarize
from hvexport.quantize.plan import (
    Integers,
    RoundedPoint,
    apply_plan,
    round_point,
    round_shared_weights,
)
from hvexport.quantize.points import QuantizationPoint, find_points, quantizable, uses_of_weights
from hvexport.quantize.ranges import Criterion, Method
from hvexport.quantize.sensitivity import approximation_errors, point_errors
from hvexport.quantize.sizes import LayerSizes, assume_sizes, measure_sizes
from hvexport.quantize.statistics import Moments, gather
from hvexport.quantize.threads import parallel_map
from hvexport.rewrites.affines import fold_upstream
from hvexport.runtime.progress import log
from hvexport.runtime.tensor_spec import Array

_POINTS_REFINED = 12
_MIN_ERROR_TO_REFINE = 0.01
# The clipping weights to try, each with a penalty factor on its measured error. Clipping does harm
# only rarely, so a few probe inputs can easily miss it.
_CLIPPING_PENALTIES = {32.0: 1.1, 2.0: 1.4, 1024.0: 1.0}


class _Trial(NamedTuple):
    error: float
    summary: Summary
    noise: float


@dataclass(frozen=True)
class Techniques:
    """Techniques that recover accuracy or trade it for speed. Each can be disabled for ablation."""

    ranges: Method = "error"
    equalize: bool = True
    compensate: bool = True
    correct_bias: bool = True
    approximations: bool = True


@dataclass
class Calibration:
    model: ir.Model
    points: dict[str, QuantizationPoint]
    summaries: dict[str, Summary]
    sensitivities: dict[str, float] = field(default_factory=dict)
    """For each quantization point, the model's squared relative error per unit of its noise."""
    fallback_levels: dict[str, int] = field(default_factory=dict)
    """For each target, the fallback level that was needed to meet the accuracy budget."""
    activations: dict[str, Activation] = field(default_factory=dict)
    approximations: dict[str, list[Approximation]] = field(default_factory=dict)
    moments: dict[str, Moments | None] = field(default_factory=dict)
    techniques: Techniques = field(default_factory=Techniques)
    sizes: LayerSizes = field(default_factory=dict)
    outputs: list[dict[str, Array]] = field(default_factory=list)
    """The float model's outputs for the first calibration batches."""
    _rounded: dict[tuple[str, Encoding, bool, bool], RoundedPoint] = field(default_factory=dict)

    def plan(
        self, encodings: Mapping[str, Encoding], paired: bool, in_fours: Collection[str] = ()
    ) -> dict[str, RoundedPoint]:
        uses, alike = uses_of_weights(self.points), defaultdict[Hashable, list[str]](list)
        cache_keys = {key: (key, own, paired, key in in_fours) for key, own in encodings.items()}
        for key in (key for key in encodings if cache_keys[key] not in self._rounded):
            scale = self.summaries[key].scale(encodings[key])
            alike[uses[key][0], scale.tobytes(), key in in_fours].append(key)

        def round_together(keys: list[str]) -> None:
            first = keys[0]
            moments = [own for key in uses[first] if (own := self.moments.get(key))]
            weights = round_shared_weights(
                self.points[first],
                self.summaries[first].scale(encodings[first]),
                moments if self.techniques.compensate else [],
                paired,
                first in in_fours,
            )
            for key in keys:
                self._rounded[cache_keys[key]] = round_point(
                    self.points[key],
                    self.summaries[key],
                    encodings[key],
                    weights,
                    self.moments.get(key),
                    self.techniques.correct_bias,
                )

        parallel_map(round_together, alike.values())
        return {key: self._rounded[cache_key] for key, cache_key in cache_keys.items()}

    def drop_statistics(self) -> None:
        self.moments.clear()
        self.outputs.clear()
        self._rounded.clear()

    def quantized(
        self,
        encodings: Mapping[str, Encoding],
        approximations: Mapping[str, Approximation],
        paired: bool,
        in_fours: Collection[str] = (),
    ) -> tuple[ir.Model, dict[str, Integers]]:
        """A copy of the graph with weights rounded and activations approximated, ready to lower."""
        model = self.model.clone()
        leading = insert_approximations(model, approximations)
        integers = apply_plan(model, self.plan(encodings, paired, in_fours))
        fold_upstream(leading)
        infer_shapes(model)
        return model, integers


def calibrate(
    model: ir.Model,
    batches: Iterable[Feeds],
    probes: Sequence[Feeds],
    techniques: Techniques,
    scores: Sequence[str],
    typical: Iterable[Feeds] | None = None,
) -> Calibration:
    """Collects statistics, chooses encodings and measures each quantization point's sensitivity.

    `batches` is read once. The first quarter of `probes` is run once per quantization point and
    activation approximation, to rank them. All of `probes` is then run a few times for the most
    sensitive points. `scores` names the outputs that hold class scores. Sizes that vary are
    measured on `typical`, or else on `probes`.
    """
    model = quantizable(model)
    sizes = measure_sizes(model, typical or probes)
    assume_sizes(model.graph, sizes)
    points = {point.key: point for point in find_points(model.graph)}
    if not points:
        return Calibration(model, points, {}, techniques=techniques)
    activations = find_activations(model.graph) if techniques.approximations else []
    statistics, counts, outputs = gather(model, list(points.values()), activations, batches)
    # A layer on a detector's proposals stays in float if no image gave it any.
    points = {key: point for key, point in points.items() if key in statistics}
    calibration = Calibration(
        model, points, {}, techniques=techniques, sizes=sizes, outputs=outputs
    )
    uses = uses_of_weights(points)
    few = -(-len(probes) // 4)
    if activations:
        calibration.activations = {activation.key: activation for activation in activations}
        calibration.approximations = _approximations(
            model, activations, counts, probes[:few], scores
        )
    calibration.moments = {key: found.moments for key, found in statistics.items()}

    def summaries_by(criterion: Criterion, keys: Collection[str]) -> dict[str, Summary]:
        def summary(key: str) -> Summary:
            shared = [statistics[use] for use in uses[key]]
            return summarize(points[key], statistics[key], criterion, techniques.equalize, shared)

        return dict(zip(keys, parallel_map(summary, keys), strict=True))

    log.info("choosing ranges for %d tensors, and measuring their sensitivity", len(points))
    summaries = summaries_by(Criterion(techniques.ranges), points)
    (trials,) = _trials(calibration, [summaries], probes[:few], scores)
    ranked = sorted(trials, key=lambda key: -trials[key].error)[:_POINTS_REFINED]
    if worst := [key for key in ranked if trials[key].error > _MIN_ERROR_TO_REFINE**2]:
        # Whether a tensor's outliers are signal or noise shows only at the model's output.
        log.info("trying other ranges for the %d most sensitive tensors", len(worst))
        weights = list(_CLIPPING_PENALTIES)[: None if techniques.ranges == "error" else 1]
        choices = [summaries_by(Criterion(techniques.ranges, own), worst) for own in weights]
        tries = dict(zip(weights, _trials(calibration, choices, probes, scores), strict=True))
        for key in worst:
            _, weight = min(
                (own[key].error * _CLIPPING_PENALTIES[w], w) for w, own in tries.items()
            )
            trials[key] = tries[weight][key]
    for key, (error, summary, noise) in trials.items():
        calibration.summaries[key], calibration.sensitivities[key] = (
            summary,
            error / max(noise, 1e-30),
        )
    return calibration


def _trials(
    calibration: Calibration,
    choices: Sequence[dict[str, Summary]],
    probes: Sequence[Feeds],
    scores: Sequence[str],
) -> list[dict[str, _Trial]]:
    """For each choice of summaries, the error that each point adds with its best encoding."""
    best = [
        {key: min(own.unsigned, key=lambda e: e.noise) for key, own in summaries.items()}
        for summaries in choices
    ]
    plans = [
        replace(calibration, summaries=summaries, _rounded={}).plan(encodings, paired=True)
        for summaries, encodings in zip(choices, best, strict=True)
    ]
    errors = point_errors(calibration.model, plans, probes, scores)
    return [
        {key: _Trial(errors[key, n], own, best[n][key].noise) for key, own in summaries.items()}
        for n, summaries in enumerate(choices)
    ]


def _approximations(
    model: ir.Model,
    activations: list[Activation],
    counts: Mapping[str, Array],
    probes: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[str, list[Approximation]]:
    log.info("fitting approximations to %d activations", len(activations))
    fitted = {
        own.key: [
            Approximation(formula, fit(formula, own.kind, counts[own.key]))
            for formula in FORMULAS
            if formula != own.kind.lower()
        ]
        for own in activations
    }
    errors = approximation_errors(model, fitted, probes, scores)
    return {key: [replace(a, error=errors[key, a]) for a in own] for key, own in fitted.items()}
