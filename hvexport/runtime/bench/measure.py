"""Checking and timing a bundle's candidates on this machine."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from hvexport.runtime.backends.base import ENGINE, ModelFile
from hvexport.runtime.backends.registry import check_threads, find_backend
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bench.crashes import find_crashes
from hvexport.runtime.bench.flags import DEFAULT_SECONDS, MAX_BATCH
from hvexport.runtime.bench.probe import probe
from hvexport.runtime.bench.profile import by_module, by_precision
from hvexport.runtime.bench.results import BenchResult, Choice, Measurement
from hvexport.runtime.bench.timing import Speedup, time_interleaved
from hvexport.runtime.bundle.availability import portable, runnable
from hvexport.runtime.bundle.execution import how_it_ran
from hvexport.runtime.bundle.folder import PORTABLE, Bundle
from hvexport.runtime.bundle.manifest import Candidate, default_candidate
from hvexport.runtime.bundle.stored_parity import stored_parity
from hvexport.runtime.contention import BUSY, is_busy
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import thermals, this_machine, usable_cores
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log, track
from hvexport.runtime.tensor_spec import Array

MAX_SECONDS = 3600

Engines = dict[str, bytes]
"""Candidate key -> the engine that this device built for it."""


@dataclass(frozen=True)
class BenchOptions:
    """By default: every target that runs here, all cores, the bundle's own batch size."""

    targets: list[str] = field(default_factory=list)
    threads: list[int] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    device: str | None = None
    provider: str | None = None
    seconds: float = DEFAULT_SECONDS
    """Spent timing each candidate, at each thread count and batch size."""
    trust: bool = False
    """Tells a remote machine that the sender trusts the bundle's machine code."""

    def __post_init__(self) -> None:
        for threads in self.threads:
            check_threads(threads)
        if not all(1 <= batch <= MAX_BATCH for batch in self.batches):
            raise InputError(f"batch must be from 1 to {MAX_BATCH}, not {self.batches}")
        if not 0 <= self.seconds <= MAX_SECONDS:
            raise InputError(f"seconds must be from 0 to {MAX_SECONDS}, not {self.seconds}")


@dataclass
class _OpenCandidate:
    candidate: Candidate
    record: Measurement
    session: Session | None = None
    files: Sequence[ModelFile] = ()


def measure(bundle: Bundle, options: BenchOptions) -> tuple[BenchResult, Engines]:
    return _Bench(bundle, options).run()


class _Bench:
    def __init__(self, bundle: Bundle, options: BenchOptions) -> None:
        self.bundle, self.options, self.manifest = bundle, options, bundle.manifest
        self.here = runnable(
            bundle, options.targets, options.device, options.provider, rebuild=True
        )
        self.samples = bundle.samples()
        self.batches = {
            batch: self._feeds(batch) for batch in options.batches or [self.manifest.batch]
        }
        self.engines: Engines = {}
        self.crashes: dict[str, str] = {}
        self.result = BenchResult(
            self.manifest.title, self.manifest.build_id, this_machine(), thermals()
        )
        self.result.skipped = self.here.skipped

    def run(self) -> tuple[BenchResult, Engines]:
        kept = self.here.candidates(self.bundle)
        references = [portable(target) for target in self.here.devices if _runs_onnx_on_cpu(target)]
        counts = list(dict.fromkeys(self.options.threads or [usable_cores()]))
        self.crashes = find_crashes(self.bundle, references + kept, max(counts), self.here.devices)
        for index, threads in enumerate(counts):
            # A GPU's time does not depend on the CPU's threads.
            to_run = [
                c for c in references + kept if not index or find_backend(c.target).runs_on_cpu
            ]
            to_run.sort(key=lambda candidate: list(self.here.devices).index(candidate.target))
            candidates = [self._open_and_check(candidate, threads) for candidate in to_run]
            candidates = [c for c in candidates if c.candidate.key not in self.result.skipped]
            self.result.busy |= is_busy(threads)
            timed = [pair for batch in self.batches for pair in self._time(candidates, batch)]
            self.result.busy |= is_busy(threads)
            for opened in candidates:
                opened.session = None  # freed before the profiling process opens the model again
            release_memory()
            for opened, record in track(timed, "profiling"):
                if not record.is_reference:
                    self._probe(opened, record)
        for target in self.here.devices:
            self._choose(target)
        self._note_conditions()
        return self.result, self.engines

    def _feeds(self, batch: int) -> dict[str, Array]:
        feeds = dict(self.samples[0][0])
        batched = (spec for spec in self.manifest.inputs if spec.batched and spec.shape)
        dynamic = [spec.name for spec in batched if isinstance(spec.shape[0], str)]
        if not dynamic and batch != self.manifest.batch:
            raise InputError(
                f"the bundle is fixed at batch {self.manifest.batch}: "
                f"build it with --batch {batch} or --batch dynamic"
            )
        for name in dynamic:
            feeds[name] = feeds[name][np.arange(batch) % len(feeds[name])]
        return feeds

    def _open_and_check(self, candidate: Candidate, threads: int) -> _OpenCandidate:
        """Load `candidate` and check its parity. A failure is recorded; the others still run."""
        log.info("loading and checking %s", candidate.key)
        release_memory()
        record = Measurement(
            candidate.target,
            candidate.name,
            candidate.shown_precision,
            threads if find_backend(candidate.target).runs_on_cpu else None,
            batch=0,
            is_reference=candidate.name == PORTABLE,
            accuracy_checked=candidate.checked != "unchecked",
        )
        if candidate.key in self.crashes:
            record.failures = [self.crashes[candidate.key]]
            return _OpenCandidate(candidate, record)
        files = candidate.model_files(self.bundle.path)  # hashing must not count as load time
        start = time.perf_counter()
        try:
            device = self.here.devices[candidate.target]
            session = self.bundle.open(candidate, record.threads, device)
            record.load_s, record.facts = time.perf_counter() - start, session.facts
            parity = stored_parity(
                session, candidate, self.samples, self.manifest.budget, self.manifest.stored_task
            )
        except SessionError as error:
            record.failures = [str(error)]
            return _OpenCandidate(candidate, record)
        if session.cpu_fallback and session.cpu_fallback.is_main_work:
            self.result.skipped[candidate.key] = session.cpu_fallback.description
            return _OpenCandidate(candidate, record)
        record.error, record.failures = parity.error, parity.failures
        self._record_execution(candidate, session, record)
        if session.built_engine:
            self.engines[candidate.key] = session.built_engine
            files.append(ModelFile(ENGINE, session.built_engine))
        return _OpenCandidate(candidate, record, session if parity.passed else None, files)

    def _record_execution(
        self, candidate: Candidate, session: Session, record: Measurement
    ) -> None:
        ran = how_it_ran(candidate, session, self.samples[0][0])
        record.int8_share, record.is_fallback = ran.int8_share, ran.is_fallback
        record.accuracy_checked = ran.accuracy_checked
        record.precision = replace(candidate, int8_share=ran.int8_share or 0).shown_precision
        self.result.notes += [note for note in ran.notes if note not in self.result.notes]

    def _time(
        self, candidates: list[_OpenCandidate], batch: int
    ) -> list[tuple[_OpenCandidate, Measurement]]:
        feeds = self.batches[batch]
        records = [replace(opened.record, batch=batch) for opened in candidates]
        self.result.measurements += records
        calls = {
            index: partial(session.infer, [feeds[name] for name in session.input_names])
            for index, opened in enumerate(candidates)
            if (session := opened.session)
        }
        log.info("timing %d models at batch %d", len(calls), batch)
        latencies = time_interleaved(calls, self.options.seconds * len(calls))
        reference_ms = {
            records[i].target: latencies[i].p50_ms for i in calls if records[i].is_reference
        }
        for index in calls:
            record, latency, opened = records[index], latencies[index], candidates[index]
            record.latency, record.throughput = latency, 1e3 * batch / latency.p50_ms
            if record.target in reference_ms:
                record.speedup = reference_ms[record.target] / latency.p50_ms
            if opened.session and opened.session.compute_ms() is not None:
                record.compute_ms = _median_compute_ms(opened.session, feeds)
        return [(candidates[index], records[index]) for index in calls]

    def _probe(self, opened: _OpenCandidate, record: Measurement) -> None:
        device, feeds = self.here.devices[record.target], self.batches[record.batch]
        try:
            found = probe(opened.candidate, opened.files, feeds, record.threads, device)
        except SessionError as error:
            self.result.notes.append(f"{record.key} could not be profiled: {error}")
            return
        record.peak_mb, record.modules = found.peak_mb, by_module(found.kernels)
        record.time_by_precision = by_precision(found.kernels)

    def _choose(self, target: str) -> None:
        """The fastest that passes, at the first batch size and over all thread counts."""
        first_batch = next(iter(self.batches))
        own = [m for m in self.result.measurements if m.target == target and not m.is_reference]
        timed = [(m, m.latency) for m in own if m.latency and m.batch == first_batch]
        if not timed:
            self.result.passed = False
            self.result.notes.append(f"no {target} candidate passes on this machine")
            return
        timed = [pair for pair in timed if not pair[0].is_fallback] or timed
        best, latency = min(timed, key=lambda pair: pair[1].p50_ms)
        if self.result.busy and find_backend(target).runs_on_cpu:
            name = self._default(target, {m.candidate for m, _ in timed}).name
            best, latency = max(
                (pair for pair in timed if pair[0].candidate == name),
                key=lambda pair: pair[0].threads or 0,
            )
        too_close = [
            other.candidate
            for other, its_latency in timed
            if other is not best and other.threads == best.threads
            if self.result.busy or not Speedup.of(latency, its_latency).is_clear
        ]
        device = self.here.devices[target]
        self.result.fastest[target] = Choice(
            best.candidate, best.threads, device, latency.p50_ms, too_close
        )

    def _default(self, target: str, passing: set[str]) -> Candidate:
        """The currently selected candidate, or the default one if that fails here."""
        own = [item for item in self.bundle.candidates([target]) if item.name in passing]
        return next(filter(self.manifest.is_selected, own), None) or default_candidate(own)

    def _note_conditions(self) -> None:
        result, before = self.result, self.result.thermals_before
        after = result.thermals_after = thermals()
        if result.busy:
            for item in result.measurements:
                item.speedup = None
            result.notes.append(
                f"{BUSY}, so these timings are unreliable: run this again on a quiet machine"
            )
        elif any(item.latency and item.latency.noisy for item in result.measurements):
            result.notes.append(
                "too noisy to rank close candidates: stop other work, or raise --seconds"
            )
        if before.celsius is not None and after.celsius is not None:
            result.notes.append(f"hottest sensor: {before.celsius:.0f} C, then {after.celsius:.0f}")
        if (after.throttle_events or 0) > (before.throttle_events or 0):
            result.notes.append(
                "the CPU was throttled during the run: these latencies are too high"
            )


def _runs_onnx_on_cpu(target: str) -> bool:
    return find_backend(target).runs_on_cpu and find_backend(target).reads_onnx


def _median_compute_ms(session: Session, feeds: dict[str, Array], runs: int = 50) -> float:
    times = []
    for _ in range(runs):
        session.run(feeds)
        times.append(session.compute_ms() or 0.0)
    return statistics.median(times)
