"""Timing a build's candidates against each other, the source model and the unoptimized exports."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from hvexport.build.candidates import open_candidates
from hvexport.build.staging import Staging
from hvexport.build.variants import Lowering
from hvexport.export.frames import InputFormat
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.bench.timing import Latency, time_interleaved
from hvexport.runtime.bundle.folder import PORTABLE
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.contention import BUSY, is_busy
from hvexport.runtime.progress import log
from hvexport.sources.threads import torch_threads

_SECONDS_EACH = {"normal": 1.3, "high": 4.0}
_SOURCE = "source"
# The size of model.onnx, in bytes, above which the unoptimized exports are timed separately.
# A loaded float model takes up to twice its file size, and a default build loads five of them.
_LARGEST_FOR_ONE_RUN = 300e6


@dataclass(frozen=True)
class Timings:
    candidates: dict[str, Latency] = field(default_factory=dict)
    source: Latency | None = None
    busy: bool = False
    """Whether other processes were using the CPU during the benchmark."""
    notes: list[str] = field(default_factory=list)


def benchmark(
    candidates: Sequence[Candidate], lowering: Lowering, input_format: InputFormat, staging: Staging
) -> Timings:
    """Measures the latency of each candidate that ran on its own target during validation."""
    portable, threads, notes = lowering.portable, lowering.options.threads, []
    floats = next(lowering.datasets.batches(1))
    feeds = input_format.feeds(floats)

    def calls_of(listed: Sequence[Candidate]) -> dict[str, Callable[[], object]]:
        calls: dict[str, Callable[[], object]] = {}
        compiled = [item for item in listed if item.files]
        for item, session in open_candidates(compiled, lowering, staging, timed=True):
            if isinstance(session, SessionError):  # validation has recorded why
                continue
            with suppress(SessionError):
                session.run(feeds)
                calls[item.key] = partial(session.run, feeds)
        return calls

    unoptimized = [item for item in candidates if item.is_unoptimized]
    ran = [item for item in candidates if item.facts and item.role != "alternative"]
    separately = bool(unoptimized) and staging.path(PORTABLE).stat().st_size > _LARGEST_FOR_ONE_RUN
    if not (calls := calls_of(ran if separately else unoptimized + ran)):
        return Timings()
    if portable.source.module is not None and not portable.captured.has_bare_squeeze:
        calls[_SOURCE] = partial(portable.source.run, floats)
    log.info("timing %d models in turns", len(calls))
    busy = is_busy(threads)
    with torch_threads(threads):
        seconds = 0 if busy else _SECONDS_EACH[lowering.options.effort] * len(calls)
        latencies = time_interleaved(calls, seconds)
    if separately:
        # The machine's speed drifts between runs. Each target's FP32 candidate is timed in both,
        # and the ratio of its two latencies corrects for that.
        references = {item.key: f"{item.target}/fp32" for item in unoptimized}
        calls = {key: call for key, call in calls.items() if key in references.values()}
        rounds = len(next(iter(latencies.values())).round_ms)  # speed-ups pair up the rounds
        second = time_interleaved(calls_of(unoptimized) | calls, 0, min_rounds=rounds)
        for key, reference in references.items():
            if key in second and reference in second:
                drift = latencies[reference].p50_ms / second[reference].p50_ms
                latencies[key] = second[key].scaled(drift)
        notes.append(
            "to save memory, the unoptimized exports were timed in a separate run, and their "
            "times are scaled to match"
        )
    calls.clear()
    if busy := busy or is_busy(threads):
        notes.append(
            f"{BUSY}, so these latencies are unreliable and the default candidates were selected: "
            "run `hvexport bench --select` on a quiet machine"
        )
    return Timings(latencies, latencies.pop(_SOURCE, None), busy, notes)
