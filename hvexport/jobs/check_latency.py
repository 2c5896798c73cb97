"""The latency gate. It compares speed-ups over the plain export in one race, never milliseconds."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hvexport.jobs.baseline import Baseline
from hvexport.report.checks import Difference
from hvexport.runtime.manifest import Manifest
from hvexport.runtime.progress import log
from hvexport.runtime.timing import NOISY

RACES = 3
"""A loss must show in this many races, each with sessions of its own."""
_JITTER_MS = 0.01  # what a call's overhead varies by, which is much of a very small model's time
_MOST_JITTER = 0.25


@dataclass(frozen=True)
class Speedup:
    """Two estimates. Noise that comes in bursts misleads one, and steady noise the other."""

    by_rounds: float
    by_fastest: float
    ms: float

    @property
    def low(self) -> float:
        return min(self.by_rounds, self.by_fastest)

    @property
    def high(self) -> float:
        return max(self.by_rounds, self.by_fastest)

    def is_below(self, floor: float) -> bool:
        return self.high < floor * (1 - min(_JITTER_MS / self.ms, _MOST_JITTER))


Race = dict[str, Speedup]


def speedups(manifest: Manifest) -> Race:
    plain = {item.target: item.latency for item in manifest.candidates if item.name == "plain"}
    race = {}
    for item in [] if manifest.busy else manifest.kept:
        if (own := item.latency) and (other := plain.get(item.target)):
            ratios = [a / b for a, b in zip(other.round_ms, own.round_ms, strict=True)]
            fastest = other.quantiles_ms[1] / own.quantiles_ms[1]
            race[item.key] = Speedup(statistics.median(ratios), fastest, own.p50_ms)
    return race


def settled_speedups(race: Race, race_again: Callable[[], Race]) -> dict[str, float]:
    """The figures for a baseline. They err low, since a lucky one would fail every later check."""
    if any(speedup.high > speedup.low * (1 + NOISY) for speedup in race.values()):
        log.info("the timing was noisy: building again")
        again = race_again()
        race = {k: min(s, again.get(k, s), key=lambda s: s.high / s.low) for k, s in race.items()}
    return {key: round(speedup.low, 2) for key, speedup in race.items()}


def latency_differences(
    old: Baseline, new: Baseline, allowed: float, race: Race, race_again: Callable[[], Race]
) -> Iterator[Difference]:
    same_kernels = old.machine.instruction_sets == new.machine.instruction_sets
    same_cpu = same_kernels and (old.machine.cpu, old.threads) == (new.machine.cpu, new.threads)
    if race and not same_cpu:
        timed = f"the baseline was timed on another CPU or thread count ({old.machine})"
        yield Difference("latency", f"{timed}, so the plain export is the mark", fails=False)
    floors = {}
    for key, figures in old.candidates.items():
        if figures.speedup is None or key not in race:
            continue
        if same_kernels or key.endswith("/fp32"):
            floors[key] = (figures.speedup if same_cpu else min(figures.speedup, 1)) * (1 - allowed)
        else:
            text = f"{key} is not gated: its speed depends on instructions that differ here"
            yield Difference("latency", text, fails=False)
    lost = {key: race[key].high for key, floor in floors.items() if race[key].is_below(floor)}
    for _ in range(RACES - 1):
        if not lost:
            return
        log.info("%s looks slower: building and timing again", ", ".join(lost))
        race = race_again()
        confirmed = [key for key in lost if key in race and race[key].is_below(floors[key])]
        lost = {key: max(lost[key], race[key].high) for key in confirmed}
    for key, best in lost.items():
        yield Difference(
            "latency",
            f"{key}: {old.candidates[key].speedup:.2f}x -> {best:.2f}x the speed of the plain "
            f"export, under {floors[key]:.2f}x in each of {RACES} races",
        )
