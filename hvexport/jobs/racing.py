"""Timing a build's candidates against each other, the source model and the plain exports."""

from collections.abc import Callable
from functools import partial

from hvexport.capture.threads import torch_threads
from hvexport.jobs.candidates import open_candidates
from hvexport.jobs.verdicts import Judge
from hvexport.runtime.bundle import PORTABLE
from hvexport.runtime.contention import BUSY, is_busy
from hvexport.runtime.manifest import BASELINE, Manifest
from hvexport.runtime.progress import log
from hvexport.runtime.staging import Staging
from hvexport.runtime.timing import race

_SECONDS_EACH = {"normal": 1.3, "high": 4.0}
_SOURCE = "source"
# An open float model takes up to twice its file, and a default build races five.
_LARGEST_FOR_ONE_RACE = 300e6


def time_candidates(manifest: Manifest, judge: Judge, staging: Staging) -> None:
    """Gives a latency to each candidate that really ran, and notes whether it can be trusted."""
    threads = judge.options.threads
    plain = [item for item in manifest.candidates if item.rejected == BASELINE]
    apart = bool(plain) and staging.path(PORTABLE).stat().st_size > _LARGEST_FOR_ONE_RACE
    ran = [item for item in manifest.candidates if item.facts]
    sessions = open_candidates(ran if apart else plain + ran, staging, threads, timed=True)
    floats = next(judge.workshop.evidence.batches(1))
    feeds = judge.as_given(floats)

    def calls() -> dict[str, Callable[[], object]]:
        real = [item.key for item in manifest.candidates if item.facts and item.key in sessions]
        return {key: partial(sessions[key].run, feeds) for key in real}

    if not (field := calls()):
        return
    if judge.source.module is not None and not judge.portable.captured.keeps_batch:
        field[_SOURCE] = partial(judge.source.run, floats)
    log.info("timing")
    manifest.busy = is_busy(threads)
    seconds = 0 if manifest.busy else _SECONDS_EACH[judge.options.effort] * len(field)
    with torch_threads(threads):
        latencies = race(field, seconds)
    field.clear()
    if apart:
        # The machine drifts between races, so each target's FP32 runs in both and sets the pace.
        pacers = {item.key: f"{item.target}/fp32" for item in plain}
        for key in sessions.keys() - pacers.values():
            del sessions[key]
        sessions |= open_candidates(plain, staging, threads, timed=True)
        rounds = len(next(iter(latencies.values())).round_ms)  # they are compared one by one
        second = race(calls(), 0, min_rounds=rounds)
        for key, pacer in pacers.items():
            if key in second and pacer in second:
                latencies[key] = second[key].scaled(latencies[pacer].p50_ms / second[pacer].p50_ms)
        manifest.notes.append(
            "to save memory, the plain exports raced FP32 alone: their times are scaled to match"
        )
    sessions.clear()
    manifest.busy = manifest.busy or is_busy(threads)
    if manifest.busy:
        manifest.notes.append(
            f"{BUSY}, so these latencies mean little, and the default candidates are selected: "
            "run `hvexport bench --select` on a quiet machine"
        )
    manifest.reference.latency = latencies.get(_SOURCE)
    for candidate in manifest.candidates:
        candidate.latency = latencies.get(candidate.key)
