"""Autotunes the lowering for latency, then returns layers to float until accuracy passes."""

import math
from collections.abc import Iterator
from typing import Any

from hvexport.build.accuracy import AccuracyEstimator
from hvexport.build.plan import Request
from hvexport.build.search import BusyError, Change, OpenVariant, TimedSearch, cheapest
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
from hvexport.targets.base import GRAPH, UNOPTIMIZED, TuningConfig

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
        self._measured: dict[tuple[str, str], float] = {}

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
        return self._tuned(variant, self._changes(request, parameters, first))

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

    def _changes(
        self, request: Request, parameters: dict[str, tuple[Any, ...]], first: TuningConfig
    ) -> list[Change]:
        changes = [(name, own) for name, values in parameters.items() for own in values]
        if self._options.effort != "high":
            changes = [own for own in changes if own not in request.target.seldom_faster]
            # FP32 is seldom selected when a narrower precision is built too.
            if request.precision == "fp32" and not request.is_only:
                changes = [own for own in changes if own == (GRAPH, UNOPTIMIZED)]
        # The graph is tuned last, so that the unoptimized export is timed against the best config.
        changes.sort(key=lambda change: change[0] == GRAPH)
        return [{name: value} for name, value in changes if value != first[name]]

    def _tuned(self, variant: Variant, changes: list[Change]) -> Variant:
        """The fastest variant, at the lowest fallback level that meets the budget."""
        target = variant.target
        if changes:
            log.info("tuning %s", target.key(variant.precision))
        if changes and not target.can_be_timed():
            variant = cheapest(self._lowering, variant, changes)
        elif changes and (best := self._fastest(variant, changes)):
            variant = best.variant
            if self._measures_accuracy(variant) and find_backend(target.name).runs_on_cpu:
                self._budget_used(variant, best.session)  # remembered, which saves opening it again
            del best  # so that a large model's session is closed before the next one opens
        if self._measures_accuracy(variant):
            return self._within_budget(variant)
        table = self._datasets.table if variant.precision == "int8" else None
        level = table.fallback_levels.get(target.name + target.suffix, 0) if table else 0
        return (level and self._at_level(variant, level)) or variant

    def _fastest(self, first: Variant, changes: list[Change]) -> OpenVariant | None:
        try:
            return TimedSearch(self._lowering, self._accuracy).fastest(first, changes)
        except BusyError:
            self.notes.append(f"{BUSY}, so {first.target.key(first.precision)} was not tuned")
            return None

    def _measures_accuracy(self, variant: Variant) -> bool:
        has_inputs = self._datasets.calibration_is_real or not self._source.trained
        return has_inputs and variant.precision in ("int8", *variant.target.half_in_graph)

    def _within_budget(self, variant: Variant) -> Variant:
        """Raises the fallback level, which returns more layers to float, until accuracy passes."""
        best, least = variant, math.inf
        while (used := self._budget_used(variant)) is not None:
            if used < least:
                best, least = variant, used
            if used <= _BUDGET_TO_USE:
                break
            if (safer := self._at_level(variant, variant.fallback_level + 1)) is None:
                break
            log.info("%s: returning layers to float", variant.target.key(variant.precision))
            variant = safer
        return best

    def _at_level(self, variant: Variant, level: int) -> Variant | None:
        return self._lowering.variant(variant.target, variant.precision, variant.config, level)

    def _budget_used(self, variant: Variant, session: Session | None = None) -> float | None:
        """None if it does not run. Compiling or validating it will record why."""
        target, threads = variant.target, self._options.threads
        if (key := (target.kernels, variant.model.digest)) not in self._measured:
            try:
                session = session or target.open_for_accuracy(
                    variant.model, threads, variant.settings
                )
                self._measured[key] = self._accuracy.budget_used(variant, session)
            except SessionError:
                return None
        return self._measured[key]
