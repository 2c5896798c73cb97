"""Searches a target's tuning parameters for the fastest variant."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from hvexport.build.accuracy import AccuracyEstimator
from hvexport.build.sessions import open_together, sessions_at_once
from hvexport.build.variants import Lowering, Variant
from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bench.timing import Latency, Speedup, time_interleaved
from hvexport.runtime.contention import is_busy
from hvexport.runtime.progress import log

Change = Mapping[str, Any]
"""One tuning parameter, with another value."""

_SECONDS_EACH = {"normal": 0.8, "high": 2.5}


class BusyError(Exception):
    """Other processes are using the CPU, so no timing can be trusted."""


@dataclass(eq=False)
class OpenVariant:
    variant: Variant
    session: Session
    penalty: float = math.inf
    """Multiplies its latency in comparisons. It is infinite unless its results are usable."""


class TimedSearch:
    """Times several changes at once against the best variant so far, as memory allows."""

    def __init__(self, lowering: Lowering, accuracy: AccuracyEstimator) -> None:
        self._lowering, self._accuracy, self._options = lowering, accuracy, lowering.options
        self._feeds = next(lowering.datasets.batches(1))
        self._seen: set[tuple[str, str]] = set()

    def fastest(self, first: Variant, changes: Sequence[Change]) -> OpenVariant | None:
        """None if no variant runs and gives the right results."""
        self._require_quiet()
        # TensorRT times kernels while it builds an engine, so it must have the GPU to itself.
        on_cpu = find_backend(first.target.name).runs_on_cpu
        count = sessions_at_once(self._lowering.portable) if on_cpu else 1
        best, pending = None, [{}, *changes]
        while pending:
            group, pending = pending[:count], pending[count:]
            start = best.variant if best else first
            others = self._open(self._changed(start, group), count)
            while best is None and others:
                best = others.pop(0)
                best = best if self._measure(best) else None
            winners = self._winners(others, best) if best else []
            del others
            if winners:
                best = winners[0]
                # Each of the other gains may add to this one.
                pending += [_change(start, own.variant) for own in winners[1:]]
            del winners
        return best

    def _changed(self, start: Variant, changes: Iterable[Change]) -> Iterator[Variant]:
        """Without those that are the same as an earlier variant."""
        for change in changes:
            config = {**start.config, **change}
            own = self._lowering.variant(start.target, start.precision, config) if change else start
            if own and (identity := own.identity()) not in self._seen:
                self._seen.add(identity)
                yield own

    def _open(self, variants: Iterable[Variant], count: int) -> list[OpenVariant]:
        def open_one(own: Variant) -> Session:
            session = own.target.open_for_timing(own.model, self._options, own.settings)
            session.run(self._feeds)
            return session

        opened = []
        for variant, session in open_together(open_one, variants, count):
            if isinstance(session, SessionError):
                log.info("%s does not run: %s", dict(variant.config), session)
            else:
                opened.append(OpenVariant(variant, session))
        return opened

    def _measure(self, own: OpenVariant) -> bool:
        """Sets its penalty, and returns whether its results are usable."""
        try:
            own.penalty = self._accuracy.penalty(own.variant, own.session)
        except SessionError as error:
            log.info("%s does not run: %s", dict(own.variant.config), error)
            own.penalty = math.inf
        return own.penalty < math.inf

    def _winners(self, others: list[OpenVariant], best: OpenVariant) -> list[OpenVariant]:
        """Those that are clearly faster than `best`, the fastest first."""
        # With the same precision in each layer, the error is all but the same. So it is measured
        # only after such a variant has won on time.
        alike = [own for own in others if own.variant.layers == best.variant.layers]
        for own in alike:
            own.penalty = best.penalty
        others = [own for own in others if own in alike or self._measure(own)]
        # A change must win most rounds, so one that loses the first two is not timed further.
        times = self._time(others, best, 0, min_rounds=2)
        others = [own for own in others if _wins_a_round(own, best, times)]
        times = self._time(others, best, _SECONDS_EACH[self._options.effort] * (len(others) + 1))

        def speedup(own: OpenVariant) -> Speedup:
            return Speedup.of(times[own].scaled(own.penalty), times[best].scaled(best.penalty))

        others = [own for own in others if speedup(own).is_clear]
        others = [own for own in others if own not in alike or self._measure(own)]
        others = [own for own in others if speedup(own).is_clear]
        return sorted(others, key=lambda own: -speedup(own).by_rounds)

    def _time(
        self, others: list[OpenVariant], best: OpenVariant, seconds: float, **rounds: int
    ) -> dict[OpenVariant, Latency]:
        if not others:
            return {}
        calls = {own: partial(own.session.run, self._feeds) for own in (*others, best)}
        times = time_interleaved(calls, seconds, **rounds)
        self._require_quiet()
        return times

    def _require_quiet(self) -> None:
        if is_busy(self._options.threads):
            raise BusyError


def _wins_a_round(own: OpenVariant, best: OpenVariant, times: dict[OpenVariant, Latency]) -> bool:
    pairs = zip(times[own].round_ms, times[best].round_ms, strict=True)
    return any(new * own.penalty <= old * best.penalty for new, old in pairs)


def _change(start: Variant, changed: Variant) -> Change:
    return {name: value for name, value in changed.config.items() if value != start.config[name]}


def cheapest(lowering: Lowering, first: Variant, changes: Sequence[Change]) -> Variant:
    """For a target that cannot be timed here: keeps each change that lowers its estimated cost."""

    def cost_of(variant: Variant) -> float | None:
        try:
            return variant.target.estimated_cost(variant.model, lowering.options)
        except SessionError as error:
            log.info("%s does not compile: %s", dict(variant.config), error)
            return math.inf

    best, least, seen = first, cost_of(first), {first.identity()}
    if least is None:
        return first
    for change in changes:
        other = lowering.variant(first.target, first.precision, {**best.config, **change})
        if other is None or (identity := other.identity()) in seen:
            continue
        seen.add(identity)
        if (cost := cost_of(other)) is not None and cost < least:
            best, least = other, cost
    return best
