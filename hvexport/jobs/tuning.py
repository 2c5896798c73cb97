"""Choosing a variant by measurement: its form by timing, and its retreat by the budget."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hvexport.graph.edit import Array
from hvexport.jobs.variants import GRAPH, Variant, Workshop
from hvexport.runtime.contention import BUSY, is_busy
from hvexport.runtime.errors import InputError
from hvexport.runtime.metrics import Comparison
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import Session, SessionError
from hvexport.runtime.tensors import Feeds
from hvexport.runtime.ties import settle_ties
from hvexport.runtime.timing import race
from hvexport.targets import Form, Target

_SECONDS_A_RACE = {"normal": 1.6, "high": 5.0}
_PHOTOS_TO_COMPARE, _PHOTOS_TO_SEARCH = 12, 100
_KEPT_OUTPUT_BYTES = 1 << 28
_WORTH_A_CHANGE = 0.985
# The search sees the calibration photos, and the verdict others, so it must leave room.
_ROOM = 0.8
_CLOSEST_SHARE = 0.2


class _Contender(NamedTuple):
    variant: Variant
    session: Session
    handicap: float  # on its latency, for its error


class _BusyError(Exception):
    """Other work is using the cores, so the default configuration stays."""


class Tuner:
    def __init__(self, workshop: Workshop) -> None:
        self.workshop, self.options = workshop, workshop.options
        self.evidence, self.source = workshop.evidence, workshop.portable.source

    def choose(self, target: Target, precision: str, thorough: bool) -> Variant | None:
        """Without `thorough`, only which graph to start from is timed. None if nothing in the
        model can take that precision."""
        knobs = self.workshop.knobs(target, precision)
        usual = {knob: values[0] for knob, values in knobs.items()}
        if (recorded := self.options.tuning.get(f"{target.name}/{precision}")) is not None:
            return self._replay(target, precision, usual, dict(recorded))
        first = self.workshop.variant(target, precision, usual)
        if first is None:
            return None
        # The graph comes last, so that the plain export meets the best of the lowered forms.
        tuned = [knob for knob in knobs if knob != GRAPH and thorough] + [GRAPH] * (GRAPH in knobs)
        changes = [{knob: value} for knob in tuned for value in knobs[knob][1:]]
        if changes:
            log.info("tuning %s/%s", target.name, precision)
            try:
                first = self._fastest(first, changes)
            except _BusyError:
                self.workshop.notes.append(f"{BUSY}, so {target.name}/{precision} was not tuned")
        return self._within_budget(first)

    def _replay(
        self, target: Target, precision: str, usual: Form, recorded: dict[str, Any]
    ) -> Variant | None:
        retreat, knobs = recorded.pop("retreat", 0), self.workshop.knobs(target, precision)
        if not isinstance(retreat, int) or retreat < 0:
            raise InputError(f"the recorded retreat of {target.name}/{precision} is no count")
        # A choice that this machine or release lacks falls back to the usual one.
        known = {knob: value for knob, value in recorded.items() if value in knobs.get(knob, ())}
        return self.workshop.variant(target, precision, {**usual, **known}, retreat)

    def _fastest(self, first: Variant, changes: list[dict[str, Any]]) -> Variant:
        """Races each change against the best so far, so that only two models are ever loaded."""
        seen: set[tuple[str, str]] = set()
        self._require_quiet()
        best = self._contender(first, seen)
        for change in changes:
            form = {**(best.variant if best else first).form, **change}
            rival = self._contender(
                self.workshop.variant(first.target, first.precision, form), seen
            )
            if rival and (best is None or self._beats(rival, best)):
                best = rival
            del rival
        return best.variant if best else first

    def _contender(self, variant: Variant | None, seen: set[tuple[str, str]]) -> _Contender | None:
        """None for a variant that fails, or that is the same as an earlier one."""
        if variant is None:
            return None
        if (mark := (variant.draft.digest(), str(variant.settings))) in seen:
            return None
        seen.add(mark)
        try:
            session = self._open(variant, timed=True)
            strain, _ = self._strains(variant, session, _PHOTOS_TO_COMPARE)
        except SessionError as error:
            log.info("%s does not run: %s", dict(variant.form), error)
            return None
        if variant.precision == "fp32":
            return _Contender(variant, session, 1.0) if strain <= 1 else None
        # By error alone: on so few photos, the estimate of agreement is mostly noise.
        return _Contender(variant, session, 1 + min(strain, 1e3) ** 2)

    def _beats(self, rival: _Contender, best: _Contender) -> bool:
        feeds = self._examples[0][0]
        calls = {i: partial(own.session.run, feeds) for i, own in enumerate((rival, best))}
        new, old = race(calls, _SECONDS_A_RACE[self.options.effort]).values()
        self._require_quiet()
        # Round by round, since the machine's speed drifts between rounds.
        ratios = np.divide(new.round_ms, old.round_ms) * rival.handicap / best.handicap
        # The usual forms are good ones, so a change must win in most rounds, not by luck.
        return bool(np.median(ratios) < _WORTH_A_CHANGE and np.percentile(ratios, 80) < 1)

    def _require_quiet(self) -> None:
        if is_busy(self.options.threads):
            raise _BusyError

    def _within_budget(self, variant: Variant) -> Variant:
        """Returns the worst layers to float, step by step, until the budget holds."""
        make = partial(self.workshop.variant, variant.target, variant.precision, variant.form)
        if self.source.trained and not self.evidence.photos_to_learn:
            table = self.evidence.table if variant.precision == "int8" else None
            retreat = table.retreats.get(variant.target.name, 0) if table else 0
            return (retreat and make(retreat)) or variant
        if variant.precision not in ("int8", *variant.target.half_in_graph):
            return variant
        best, least = variant, math.inf
        while True:
            strain = max(
                self._strains(variant, self._open(variant, timed=False), _PHOTOS_TO_SEARCH)
            )
            if strain < least:
                best, least = variant, strain
            if strain <= _ROOM or (safer := make(variant.retreat + 1)) is None:
                return best
            log.info("%s/%s: returning layers to float", variant.target.name, variant.precision)
            variant = safer

    def _open(self, variant: Variant, timed: bool) -> Session:
        return variant.target.open_for_tuning(
            variant.draft, self.options.threads, variant.settings, timed
        )

    def _strains(self, variant: Variant, session: Session, photos: int) -> tuple[float, float]:
        """The shares that a variant uses of the budget for error, and of that for agreement."""
        budget, comparison = self.options.budget, Comparison(self.source.scores)
        name = self.source.scores[0] if self.source.scores and self.source.trained else None
        scores: list[Array] = []
        for feeds, expected in self._examples[: -(-photos // self.evidence.batch)]:
            got = session.run(feeds)
            if variant.precision == "fp32":
                got = settle_ties(
                    got, expected, feeds, self.workshop.portable.reference, budget.fp32_error
                ).outputs
            comparison.add(got, expected)
            scores += [np.atleast_2d(got[name])] if name else []
        strain = comparison.budget_used(variant.precision, budget)
        if name is None or not math.isfinite(strain):
            return strain, 0.0
        got_scores = np.concatenate(scores)
        reference = np.concatenate([np.atleast_2d(own[name]) for _, own in self._examples])
        changed = expected_changes(got_scores, reference)
        return strain, changed / max(1 - budget.min_agreement, 1e-12)

    @cached_property
    def _examples(self) -> list[tuple[Feeds, Feeds]]:
        """Learning inputs with the reference's outputs, as many as fit in a fixed memory."""
        examples, size = [], 0
        for feeds in self.evidence.batches(_PHOTOS_TO_SEARCH):
            examples.append((feeds, self.workshop.portable.reference(feeds)))
            size += sum(array.nbytes for arrays in examples[-1] for array in arrays.values())
            if size > _KEPT_OUTPUT_BYTES:
                break
        return examples


def expected_changes(got: Array, expected: Array) -> float:
    """The share of answers that noise of this size is likely to change.

    Counting changed answers on a hundred photos is too coarse to steer by. Instead, the noise
    seen on each photo's lead over its runner-up is tried against every photo's lead. `got` may
    cover only the first photos.
    """
    second, first = np.argsort(expected, axis=1)[:, -2:].T

    def leads(scores: Array) -> Array:
        rows = np.arange(len(scores))
        return np.asarray(scores[rows, first[rows]] - scores[rows, second[rows]])

    noise = np.sort(np.abs(leads(got) - leads(expected)[: len(got)]))
    ordered = np.sort(leads(expected))
    # Small leads are about evenly spread. A few near ties by chance, which any noise may flip,
    # would otherwise send the whole model back to float.
    closest = int(_CLOSEST_SHARE * len(ordered))
    evenly = ordered[closest] * (np.arange(closest) + 0.5) / (closest + 0.5)
    ordered[:closest] = np.maximum(ordered[:closest], evenly)
    beaten = len(noise) - np.searchsorted(noise, ordered, side="right")
    return float(beaten.mean() / len(noise) / 2)
