"""Autotunes the lowering for latency, then returns layers to float until accuracy passes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from hvexport.build.accuracy import AccuracyEstimator
from hvexport.build.plan import Request
from hvexport.build.search import BusyError, Change, TimedSearch, cheapest
from hvexport.build.variants import FALLBACK_LEVEL, Lowering, Variant
from hvexport.options.build import BuildOptions, Tuning
from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.contention import BUSY
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BASELINE_FORMAT
from hvexport.runtime.progress import log
from hvexport.runtime.records import from_json
from hvexport.targets.base import GRAPH, UNOPTIMIZED

# The search measures on the calibration set, so it leaves a margin for the validation images.
_BUDGET_TO_USE = 0.8


def recorded_tuning(options: BuildOptions) -> Tuning:
    """Each candidate's recorded tuning config, which is replayed instead of autotuning."""
    path = options.replay
    if path is None:
        return options.tuning or {}
    if not path.name.endswith(".baseline.json"):
        return {item.key: item.tuning for item in Bundle(path).manifest.kept}
    candidates = BASELINE_FORMAT.read(path).get("candidates")
    found = from_json(dict[str, dict[str, Any]], candidates, str(path))
    return {
        key: from_json(dict[str, Any], own.get("tuning"), str(path)) for key, own in found.items()
    }


class Tuner:
    def __init__(self, lowering: Lowering, recorded: Tuning) -> None:
        self.notes: list[str] = []
        self._lowering, self._recorded, self._options = lowering, recorded, lowering.options
        self._datasets, self._source = lowering.datasets, lowering.portable.source
        self._accuracy = AccuracyEstimator(lowering)

    def choose(self, request: Request) -> Variant | None:
        """The tuned variant, or None if no layer of the model can run in the precision."""
        target, precision = request.target, request.precision
        parameters = self._lowering.tuning_parameters(target, precision)
        default = {name: values[0] for name, values in parameters.items()}
        if (recorded := self._recorded.get(target.key(precision))) is not None:
            level = recorded.get(FALLBACK_LEVEL, 0)
            if not isinstance(level, int) or level < 0:
                raise InputError(
                    f"the recorded fallback level of {target.name}/{precision} must be a whole "
                    f"number of 0 or more, not {level!r}"
                )
            # A recorded value that this machine or release lacks is replaced by the default.
            known = {k: value for k, value in recorded.items() if value in parameters.get(k, ())}
            return self._lowering.variant(target, precision, default | known, level)
        first = default | target.preferred_here(precision)
        if (variant := self._lowering.variant(target, precision, first)) is None:
            return None
        # FP32 is seldom selected when a narrower precision is built too, so in that case it is
        # only timed against the unoptimized export.
        thorough = precision != "fp32" or request.is_only or self._options.effort == "high"
        # The graph is tuned last, so that the unoptimized export is timed against the best config.
        names = [name for name in parameters if name != GRAPH and thorough] + [GRAPH] * (
            GRAPH in parameters
        )
        changes: list[Change] = [
            {name: value} for name in names for value in parameters[name] if value != first[name]
        ]
        changes = [change for change in changes if thorough or change[GRAPH] == UNOPTIMIZED]
        return self._within_budget(*self._tuned(variant, changes))

    def for_other_cpus(self, chosen: Variant) -> Iterator[tuple[str, Variant]]:
        """Untuned variants by name. A replay has only those that were recorded."""
        target, options = chosen.target, self._options
        can_validate = self._datasets.validation_is_real or not self._source.trained
        is_replay = target.key(chosen.precision) in self._recorded
        for name, precision, config in target.for_other_cpus(chosen.precision, chosen.config):
            wanted = precision == chosen.precision or (
                can_validate and not options.named_precisions
            )
            if is_replay and f"{target.name}/{name}" not in self._recorded:
                continue
            if not wanted or options.this_cpu_only:
                continue
            variant = self._lowering.variant(target, precision, config, chosen.fallback_level)
            if variant and variant.identity() != chosen.identity():
                yield name, variant

    def _tuned(self, first: Variant, changes: list[Change]) -> tuple[Variant, list[Session]]:
        """The best variant, and any session of it that can serve to measure its accuracy."""
        target = first.target
        if not changes:
            return first, []
        log.info("tuning %s", key := target.key(first.precision))
        if not target.can_be_timed():
            return cheapest(self._lowering, first, changes), []
        try:
            best = TimedSearch(self._lowering, self._accuracy).fastest(first, changes)
        except BusyError:
            self.notes.append(f"{BUSY}, so {key} was not tuned")
            return first, []
        if best is None:
            return first, []
        return best.variant, [best.session] * find_backend(target.name).runs_on_cpu

    def _within_budget(self, variant: Variant, opened: list[Session]) -> Variant:
        """Raises the fallback level, which returns more layers to float, until accuracy passes."""
        target = variant.target
        make = partial(self._lowering.variant, target, variant.precision, variant.config)
        if self._source.trained and not self._datasets.calibration_is_real:
            table = self._datasets.table if variant.precision == "int8" else None
            level = table.fallback_levels.get(target.name + target.suffix, 0) if table else 0
            return (level and make(level)) or variant
        if variant.precision not in ("int8", *target.half_in_graph):
            return variant
        best, least, threads = variant, math.inf, self._options.threads
        while True:
            try:
                if not opened:
                    opened.append(
                        target.open_for_accuracy(variant.model, threads, variant.settings)
                    )
                used = self._accuracy.budget_used(variant, opened.pop())
            except SessionError:  # compiling or validating it will record why
                return best
            if used < least:
                best, least = variant, used
            if used <= _BUDGET_TO_USE or (safer := make(variant.fallback_level + 1)) is None:
                return best
            log.info("%s: returning layers to float", target.key(variant.precision))
            variant = safer
