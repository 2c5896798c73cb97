"""Calibrating a graph once, for all targets."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx_ir as ir

from hvexport.graph.edit import Array
from hvexport.graph.evaluate import Feeds
from hvexport.graph.shapes import infer_shapes
from hvexport.quantize.activations import Activation, StandIn, find_activations, insert_stand_ins
from hvexport.quantize.curves import CURVES, fit
from hvexport.quantize.encodings import Encoding, Summary, summarize
from hvexport.quantize.plan import Integers, RoundedSite, apply_plan, round_site
from hvexport.quantize.ranges import Criterion, Method
from hvexport.quantize.sensitivity import site_errors, stand_in_errors
from hvexport.quantize.sites import Site, find_sites
from hvexport.quantize.statistics import Moments, gather
from hvexport.quantize.threads import side_by_side
from hvexport.rewrites.affines import fold_upstream
from hvexport.runtime.progress import log

_SITES_REFINED = 12
_WORTH_REFINING = 0.01
# Weights of clipping to try, each with a handicap: harm from clipping is rare, so that a few
# probes may well miss it.
_CLIPPING = {32.0: 1.1, 2.0: 1.4, 1024.0: 1.0}


class _Trial(NamedTuple):
    error: float
    summary: Summary
    noise: float


@dataclass(frozen=True)
class Techniques:
    """What wins accuracy back, or spends it. Each can be switched off, to measure what it gives."""

    ranges: Method = "error"
    equalise: bool = True
    compensate: bool = True
    correct_bias: bool = True
    stand_ins: bool = True


@dataclass
class Calibration:
    model: ir.Model
    sites: dict[str, Site]
    summaries: dict[str, Summary]
    gains: dict[str, float] = field(default_factory=dict)
    """From a site's predicted noise to the squared relative error of the model's output."""
    retreats: dict[str, int] = field(default_factory=dict)
    """For each target, how many steps towards float the budget called for."""
    activations: dict[str, Activation] = field(default_factory=dict)
    stand_ins: dict[str, list[StandIn]] = field(default_factory=dict)
    moments: dict[str, Moments | None] = field(default_factory=dict)
    techniques: Techniques = field(default_factory=Techniques)
    _rounded: dict[tuple[str, Encoding, bool], RoundedSite] = field(default_factory=dict)

    def plan(self, encodings: Mapping[str, Encoding], paired: bool) -> dict[str, RoundedSite]:
        def round_once(key: str) -> RoundedSite:
            if (mark := (key, encodings[key], paired)) not in self._rounded:
                self._rounded[mark] = round_site(
                    self.sites[key],
                    self.summaries[key],
                    encodings[key],
                    self.moments.get(key),
                    self.techniques.compensate,
                    self.techniques.correct_bias,
                    paired,
                )
            return self._rounded[mark]

        return dict(zip(encodings, side_by_side(round_once, encodings), strict=True))

    def drop_statistics(self) -> None:
        self.moments.clear()
        self._rounded.clear()

    def quantized(
        self, encodings: Mapping[str, Encoding], stand_ins: Mapping[str, StandIn], paired: bool
    ) -> tuple[ir.Model, dict[str, Integers]]:
        """A copy of the graph with these sites rounded, for a target to give integer kernels."""
        model = self.model.clone()
        leading = insert_stand_ins(model, stand_ins)
        integers = apply_plan(model, self.plan(encodings, paired))
        fold_upstream(leading)
        infer_shapes(model)
        return model, integers


def calibrate(
    model: ir.Model,
    batches: Iterable[Feeds],
    probes: Sequence[Feeds],
    techniques: Techniques,
    scores: Sequence[str],
) -> Calibration:
    """`batches` are read once. The first quarter of `probes` is run once for every site and
    stand-in, to rank them, and all of them a few times for the sites that matter most. `scores`
    names the outputs that hold class scores."""
    sites = {site.key: site for site in find_sites(model.graph)}
    calibration = Calibration(model, sites, {}, techniques=techniques)
    if not sites:
        return calibration
    activations = find_activations(model.graph) if techniques.stand_ins else []
    statistics, counts = gather(model, list(sites.values()), activations, batches)
    few = -(-len(probes) // 4)
    if activations:
        calibration.activations = {activation.key: activation for activation in activations}
        calibration.stand_ins = _stand_ins(model, activations, counts, probes[:few], scores)
    calibration.moments = {key: found.moments for key, found in statistics.items()}

    def trial(keys: Collection[str], criterion: Criterion, count: int) -> dict[str, _Trial]:
        def summary(key: str) -> Summary:
            return summarize(sites[key], statistics[key], criterion, techniques.equalise)

        summaries = dict(zip(keys, side_by_side(summary, keys), strict=True))
        best = {key: min(own.unsigned, key=lambda e: e.noise) for key, own in summaries.items()}
        plan = replace(calibration, summaries=summaries, _rounded={}).plan(best, paired=True)
        errors = site_errors(model, plan, probes[:count], scores)
        return {key: _Trial(errors[key], summaries[key], best[key].noise) for key in summaries}

    log.info("choosing ranges for %d tensors, and ranking them", len(sites))
    trials = trial(sites, Criterion(techniques.ranges), few)
    ranked = sorted(trials, key=lambda key: -trials[key].error)[:_SITES_REFINED]
    if worst := [key for key in ranked if trials[key].error > _WORTH_REFINING**2]:
        # Whether a tensor's outliers are signal or noise shows only at the model's output.
        log.info("trying other ranges for the %d most sensitive", len(worst))
        weights = list(_CLIPPING)[: None if techniques.ranges == "error" else 1]
        tries = {w: trial(worst, Criterion(techniques.ranges, w), len(probes)) for w in weights}
        for key in worst:
            _, weight = min((own[key].error * _CLIPPING[w], w) for w, own in tries.items())
            trials[key] = tries[weight][key]
    for key, (error, summary, noise) in trials.items():
        calibration.summaries[key], calibration.gains[key] = summary, error / max(noise, 1e-30)
    return calibration


def _stand_ins(
    model: ir.Model,
    activations: list[Activation],
    counts: Mapping[str, Array],
    probes: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[str, list[StandIn]]:
    log.info("fitting cheaper curves to %d activations", len(activations))
    fitted = {
        own.key: [
            StandIn(curve, fit(curve, own.kind, counts[own.key]))
            for curve in CURVES
            if curve != own.kind.lower()
        ]
        for own in activations
    }
    errors = stand_in_errors(model, fitted, probes, scores)
    return {key: [replace(s, error=errors[key, s]) for s in own] for key, own in fitted.items()}
