"""Autotunes the lowering for latency, then returns layers to float until accuracy passes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from hvexport.build.plan import Request
from hvexport.build.variants import FALLBACK_LEVEL, Lowering, Variant
from hvexport.options.build import BuildOptions, Tuning
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bench.timing import Speedup, time_interleaved
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.contention import BUSY, is_busy
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BASELINE_FORMAT
from hvexport.runtime.progress import log
from hvexport.runtime.records import from_json
from hvexport.runtime.tasks.comparison import Comparison
from hvexport.runtime.tasks.ties import resolve_ties
from hvexport.runtime.tensor_spec import Feeds
from hvexport.targets.base import GRAPH, UNOPTIMIZED

_SECONDS_A_COMPARISON = {"normal": 1.6, "high": 5.0}
_IMAGES_TO_COMPARE, _IMAGES_TO_SEARCH = 12, 100
_KEPT_OUTPUT_BYTES = 1 << 28
# The search measures on the calibration set, so it leaves a margin for the validation images.
_BUDGET_TO_USE = 0.8


class _OpenVariant(NamedTuple):
    variant: Variant
    session: Session
    penalty: float
    """Multiplies the latency in comparisons, so that a less accurate variant must be faster."""


class _BusyError(Exception):
    """Other processes are using the CPU, so the default tuning config is kept."""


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


def _identity(variant: Variant) -> tuple[str, str]:
    return variant.model.digest(), str(variant.settings)


class Tuner:
    def __init__(self, lowering: Lowering, recorded: Tuning) -> None:
        self.notes: list[str] = []
        self._lowering, self._recorded, self._options = lowering, recorded, lowering.options
        self._datasets, self._source = lowering.datasets, lowering.portable.source
        self._known: list[tuple[Feeds, Feeds]] = []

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
        changes = [{n: value} for n in names for value in parameters[n] if value != first[n]]
        if changes := [change for change in changes if thorough or change[GRAPH] == UNOPTIMIZED]:
            log.info("tuning %s/%s", target.name, precision)
            search = self._fastest if target.can_be_timed() else self._cheapest
            try:
                variant = search(variant, changes)
            except _BusyError:
                self.notes.append(f"{BUSY}, so {target.name}/{precision} was not tuned")
        return self._within_budget(variant)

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
            if variant and _identity(variant) != _identity(chosen):
                yield name, variant

    def _fastest(self, first: Variant, changes: list[dict[str, Any]]) -> Variant:
        """Times each change against the best so far, so that only two models are ever loaded."""
        seen: set[tuple[str, str]] = set()
        self._require_quiet()
        best = self._open_new(first, seen)
        for change in changes:
            config = {**(best.variant if best else first).config, **change}
            other = self._open_new(
                self._lowering.variant(first.target, first.precision, config), seen
            )
            if other and (best is None or self._is_better(other, best)):
                best = other
            del other
        return best.variant if best else first

    def _cheapest(self, first: Variant, changes: list[dict[str, Any]]) -> Variant:
        """Keeps each change that lowers the target's estimated cost."""
        best, least, seen = first, self._cost(first), {first.model.digest()}
        if least is None:
            return first
        for change in changes:
            other = self._lowering.variant(first.target, first.precision, {**best.config, **change})
            if other is None or (digest := other.model.digest()) in seen:
                continue
            seen.add(digest)
            if (cost := self._cost(other)) is not None and cost < least:
                best, least = other, cost
        return best

    def _cost(self, variant: Variant) -> float | None:
        try:
            return variant.target.estimated_cost(variant.model, self._options)
        except SessionError as error:
            log.info("%s does not compile: %s", dict(variant.config), error)
            return math.inf

    def _open_new(self, variant: Variant | None, seen: set[tuple[str, str]]) -> _OpenVariant | None:
        """None for a variant that fails, or that is the same as an earlier one."""
        if variant is None or (digest := _identity(variant)) in seen:
            return None
        seen.add(digest)
        try:
            session = self._open(variant, timed=True)
            used, _ = self._budget_used(variant, session, _IMAGES_TO_COMPARE)
        except SessionError as error:
            log.info("%s does not run: %s", dict(variant.config), error)
            return None
        if variant.precision == "fp32":
            return _OpenVariant(variant, session, 1.0) if used <= 1 else None
        # The penalty uses the error only: on so few images, the task's metric is mostly noise.
        return _OpenVariant(variant, session, 1 + min(used, 1e3) ** 2)

    def _is_better(self, other: _OpenVariant, best: _OpenVariant) -> bool:
        feeds = self._examples(1)[0][0]
        calls = {n: partial(own.session.run, feeds) for n, own in enumerate((other, best))}
        # A change must win most rounds, so one that loses the first two is not timed further.
        new, old = time_interleaved(calls, 0, min_rounds=2).values()
        pairs = zip(new.round_ms, old.round_ms, strict=True)
        if all(own * other.penalty > its * best.penalty for own, its in pairs):
            self._require_quiet()
            return False
        new, old = time_interleaved(calls, _SECONDS_A_COMPARISON[self._options.effort]).values()
        self._require_quiet()
        return Speedup.of(new.scaled(other.penalty), old.scaled(best.penalty)).is_clear

    def _require_quiet(self) -> None:
        if is_busy(self._options.threads):
            raise _BusyError

    def _within_budget(self, variant: Variant) -> Variant:
        """Raises the fallback level, which returns more layers to float, until accuracy passes."""
        make = partial(self._lowering.variant, variant.target, variant.precision, variant.config)
        if self._source.trained and not self._datasets.calibration_is_real:
            table = self._datasets.table if variant.precision == "int8" else None
            level = (
                table.fallback_levels.get(variant.target.name + variant.target.suffix, 0)
                if table
                else 0
            )
            return (level and make(level)) or variant
        if variant.precision not in ("int8", *variant.target.half_in_graph):
            return variant
        best, least = variant, math.inf
        while True:
            try:
                session = self._open(variant, timed=False)
            except SessionError:  # compiling or validating it will record why
                return best
            used = max(self._budget_used(variant, session, _IMAGES_TO_SEARCH))
            del session
            if used < least:
                best, least = variant, used
            if used <= _BUDGET_TO_USE or (safer := make(variant.fallback_level + 1)) is None:
                return best
            log.info("%s: returning layers to float", variant.target.key(variant.precision))
            variant = safer

    def _open(self, variant: Variant, timed: bool) -> Session:
        target, model, settings = variant.target, variant.model, variant.settings
        if timed:
            return target.open_for_timing(model, self._options, settings)
        return target.open_for_tuning(model, self._options.threads, settings, timed=False)

    def _budget_used(self, variant: Variant, session: Session, images: int) -> tuple[float, float]:
        """The fractions of the error limit, and of the task's limits, that a variant uses."""
        budget, task, reference = (
            self._options.budget,
            self._source.task,
            self._lowering.portable.reference,
        )
        comparison, outputs = Comparison(task, exact=variant.precision == "fp32"), []
        for feeds, expected in (examples := self._examples(images)):
            got = session.run(feeds)
            if variant.precision == "fp32":
                got = resolve_ties(got, expected, feeds, reference, budget.fp32_error).outputs
            comparison.add(got, expected)
            outputs.append(got)
        used = comparison.budget_used(variant.precision, budget)
        if not (self._source.trained and self._datasets.calibration_is_real and used < math.inf):
            return used, 0.0
        return used, task.estimate_budget_used(outputs, [own for _, own in examples], budget)

    def _examples(self, images: int) -> list[tuple[Feeds, Feeds]]:
        """Calibration inputs with the reference's outputs, as many as fit in a memory limit."""
        known, batch = self._known, self._datasets.batch
        count = -(-images // batch)
        for feeds in self._datasets.batches(count * batch, start=len(known) * batch):
            size = sum(x.nbytes for example in known for own in example for x in own.values())
            if size > _KEPT_OUTPUT_BYTES:
                break
            known.append((feeds, self._lowering.portable.reference(feeds)))
        return known[:count]
