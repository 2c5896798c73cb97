"""An interleaved benchmark, which compares callables fairly while the machine's speed drifts."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

Key = TypeVar("Key")

NOISY = 0.10
"""A median is noisy if its confidence interval extends beyond this fraction on either side."""

_MIN_SPEEDUP = 1.015
_JITTER_MS = 0.01  # the variation in call overhead, which matters for a very small model
_MAX_JITTER_SHARE = 0.25

_WARM_UP_RUNS = 2
_TURN_SECONDS = 0.15
_LONG_TURN_MS = 120  # of timed calls, after which a turn may end with fewer than `min_runs`
_SLOW_MS = 250  # a call this long gains nothing from warm caches, and is a whole turn


@dataclass(frozen=True)
class Latency:
    """Milliseconds per call. `interval_ms` is a 95% confidence interval for the median."""

    p50_ms: float
    p90_ms: float
    p99_ms: float
    interval_ms: tuple[float, float]
    runs: int
    round_ms: list[float] = field(default_factory=list)
    quantiles_ms: list[float] = field(default_factory=list)
    """Every fifth percentile, from the fastest run to the slowest."""

    @property
    def margin(self) -> float:
        """The interval's longer side, as a share of the median."""
        low, high = self.interval_ms
        return max(self.p50_ms - low, high - self.p50_ms) / self.p50_ms

    @property
    def noisy(self) -> bool:
        return self.margin > NOISY

    def scaled(self, factor: float) -> "Latency":
        times = (self.p50_ms, self.p90_ms, self.p99_ms, *self.interval_ms)
        p50, p90, p99, low, high = (factor * ms for ms in times)
        rounds, quantiles = (
            [factor * ms for ms in own] for own in (self.round_ms, self.quantiles_ms)
        )
        return Latency(p50, p90, p99, (low, high), self.runs, rounds, quantiles)


def time_interleaved(
    candidates: Mapping[Key, Callable[[], object]],
    seconds: float = 3.0,
    *,
    min_rounds: int = 6,
    min_runs: int = 3,
    pause: float = 0.06,
) -> dict[Key, Latency]:
    """Time each candidate, in interleaved rounds, for about `seconds` in total.

    Each candidate gets one turn per round. A turn starts with a `pause`, in which the previous
    runtime's threads stop spinning, and with warm-up runs that refill the caches. Each candidate
    gets at least `min_rounds` turns of `min_runs` timed calls, or of fewer if they are slow.
    """
    if not candidates:
        return {}
    names = list(candidates)
    turn = min(seconds / (min_rounds * len(names)) - pause, _TURN_SECONDS)
    rounds: dict[Key, list[list[float]]] = {name: [] for name in names}
    # The first call allocates and compiles.
    first_ms = {name: _milliseconds(run) for name, run in candidates.items()}
    deadline, done = time.perf_counter() + seconds, 0
    while done < min_rounds or time.perf_counter() < deadline:
        first = done % len(names)  # rotate the order, so that no candidate always goes first
        for name in names[first:] + names[:first]:
            if len(names) > 1 or not done:
                time.sleep(pause)
            rounds[name].append(_take_turn(candidates[name], turn, min_runs, first_ms[name]))
        done += 1
    return {name: summarize(times) for name, times in rounds.items()}


def _take_turn(
    run: Callable[[], object], seconds: float, min_runs: int, first_ms: float
) -> list[float]:
    end = time.perf_counter() + seconds
    times = [_milliseconds(run)]
    if min(times[0], first_ms) > _SLOW_MS:
        return times
    times.append(_milliseconds(run))
    while time.perf_counter() < end or (
        len(times) < _WARM_UP_RUNS + min_runs and sum(times[1:]) < _LONG_TURN_MS
    ):
        times.append(_milliseconds(run))
    is_short = len(times) < _WARM_UP_RUNS + min_runs
    return times[1 if is_short else _WARM_UP_RUNS :]


def _milliseconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return 1e3 * (time.perf_counter() - start)


def summarize(rounds: Sequence[Sequence[float]]) -> Latency:
    """Calls within a round are correlated, so the confidence interval uses the round medians."""
    times = np.concatenate(rounds)
    medians = [float(np.median(times_in_round)) for times_in_round in rounds]
    p50, p90, p99 = np.percentile(times, [50, 90, 99]).tolist()
    low, high = median_interval(medians)
    quantiles = np.percentile(times, range(0, 101, 5)).tolist()
    return Latency(p50, p90, p99, (min(low, p50), max(high, p50)), len(times), medians, quantiles)


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The sign test's distribution-free 95% interval, or the range for fewer than six values."""
    ordered, count = sorted(values), len(values)
    trimmed, tail = 0, 1
    while (tail := tail + math.comb(count, trimmed + 1)) * 40 <= 2**count:
        trimmed += 1
    return ordered[trimmed], ordered[-1 - trimmed]


@dataclass(frozen=True)
class Speedup:
    """How much faster one candidate was than another, in one interleaved benchmark.

    There are two estimates, because bursts of noise distort one and steady noise the other.
    """

    by_rounds: float
    """The median of the per-round ratios, which is unaffected by the machine's drift."""
    by_fastest: float
    """The ratio of the fifth percentiles."""
    in_most_rounds: float
    """The ratio that four rounds in five reached."""
    ms: float

    @classmethod
    def of(cls, own: Latency, other: Latency) -> "Speedup":
        ratios = np.divide(other.round_ms, own.round_ms)
        median, lower = np.percentile(ratios, [50, 20]).tolist()
        return cls(median, other.quantiles_ms[1] / own.quantiles_ms[1], lower, own.p50_ms)

    @property
    def is_clear(self) -> bool:
        """Whether the speed-up is large enough to matter, and consistent across rounds.

        Every decision that one candidate is faster than another uses this test.
        """
        return self.by_rounds > _MIN_SPEEDUP and self.in_most_rounds > 1

    @property
    def low(self) -> float:
        return min(self.by_rounds, self.by_fastest)

    @property
    def high(self) -> float:
        return max(self.by_rounds, self.by_fastest)

    def is_below(self, floor: float) -> bool:
        return self.high < floor * (1 - min(_JITTER_MS / self.ms, _MAX_JITTER_SHARE))
