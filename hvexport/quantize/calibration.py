"""Calibrating a graph once, for all targets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from hvexport.graph.evaluate import Feeds
from hvexport.quantize.encodings import Encoding, Summary, summarize
from hvexport.quantize.plan import Integers, RoundedSite, apply_plan, round_site
from hvexport.quantize.ranges import Method
from hvexport.quantize.sensitivity import output_errors
from hvexport.quantize.sites import Site, find_sites
from hvexport.quantize.statistics import Moments, gather
from hvexport.runtime.progress import log, track


@dataclass(frozen=True)
class Techniques:
    """What wins accuracy back. Each can be switched off, to measure what it gives."""

    ranges: Method = "error"
    equalise: bool = True
    compensate: bool = True
    correct_bias: bool = True


@dataclass
class Calibration:
    model: ir.Model
    sites: dict[str, Site]
    summaries: dict[str, Summary]
    gains: dict[str, float] = field(default_factory=dict)
    """From a site's predicted noise to the squared relative error of the model's output."""
    retreats: dict[str, int] = field(default_factory=dict)
    """For each target, how many steps towards float the budget called for."""
    moments: dict[str, Moments | None] = field(default_factory=dict)
    techniques: Techniques = field(default_factory=Techniques)
    _rounded: dict[tuple[str, Encoding, bool], RoundedSite] = field(default_factory=dict)

    def plan(self, encodings: Mapping[str, Encoding], paired: bool) -> dict[str, RoundedSite]:
        for key, encoding in encodings.items():
            if (key, encoding, paired) not in self._rounded:
                self._rounded[key, encoding, paired] = round_site(
                    self.sites[key],
                    self.summaries[key],
                    encoding,
                    self.moments.get(key),
                    self.techniques.compensate,
                    self.techniques.correct_bias,
                    paired,
                )
        return {key: self._rounded[key, encoding, paired] for key, encoding in encodings.items()}

    def quantized(
        self, encodings: Mapping[str, Encoding], paired: bool
    ) -> tuple[ir.Model, dict[str, Integers]]:
        """A copy of the graph with these sites rounded, for a target to give integer kernels."""
        model = self.model.clone()
        return model, apply_plan(model, self.plan(encodings, paired))


def calibrate(
    model: ir.Model, batches: Iterable[Feeds], probes: Sequence[Feeds], techniques: Techniques
) -> Calibration:
    """`batches` are read once. Each of `probes` is run once for every site, to rank them."""
    sites = {site.key: site for site in find_sites(model.graph)}
    calibration = Calibration(model, sites, {}, techniques=techniques)
    if not sites:
        return calibration
    statistics = gather(model, list(sites.values()), batches)
    for key, site in track(sites.items(), "choosing ranges"):
        found = statistics.pop(key)
        calibration.summaries[key] = summarize(site, found, techniques.ranges, techniques.equalise)
        calibration.moments[key] = found.moments
    log.info("ranking %d quantizers by the error that they add", len(sites))
    best = {
        key: min(summary.unsigned, key=lambda encoding: encoding.noise)
        for key, summary in calibration.summaries.items()
    }
    for key, error in output_errors(model, calibration.plan(best, True), probes).items():
        calibration.gains[key] = error / max(best[key].noise, 1e-30)
    return calibration
