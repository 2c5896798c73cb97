"""The latency gate. It compares speed-ups over the unoptimized export, never milliseconds.

Both sides of a speed-up are timed in the same interleaved benchmark.
"""

from collections.abc import Callable, Iterator

from hvexport.regression.baseline import Baseline
from hvexport.regression.results import Difference
from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.bench.timing import NOISY, Speedup
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.progress import log

BENCHMARK_RUNS = 3
"""A slowdown must show in this many benchmark runs, each with fresh sessions."""


Speedups = dict[str, Speedup]


def speedups(manifest: Manifest) -> Speedups:
    unoptimized = {item.target: item.latency for item in manifest.candidates if item.is_unoptimized}
    measured = {}
    for item in [] if manifest.busy else manifest.kept:
        other = unoptimized.get(item.target)
        if not find_backend(
            item.target
        ).reads_onnx:  # it cannot run that export, so PyTorch stands in
            other = manifest.reference.latency
        if (own := item.latency) and other:
            measured[item.key] = Speedup.of(own, other)
    return measured


def baseline_speedups(
    measured: Speedups, measure_again: Callable[[], Speedups]
) -> dict[str, float]:
    """The speed-ups to record. They err low, since a lucky one would fail every later check."""
    if any(speedup.high > speedup.low * (1 + NOISY) for speedup in measured.values()):
        log.info("the timing was noisy: building again")
        again = measure_again()
        measured = {
            k: min(s, again.get(k, s), key=lambda s: s.high / s.low) for k, s in measured.items()
        }
    return {key: round(speedup.low, 2) for key, speedup in measured.items()}


def latency_differences(
    old: Baseline,
    new: Baseline,
    allowed: float,
    measured: Speedups,
    measure_again: Callable[[], Speedups],
) -> Iterator[Difference]:
    same_kernels = old.machine.instruction_sets == new.machine.instruction_sets
    same_cpu = same_kernels and (old.machine.cpu, old.threads) == (new.machine.cpu, new.threads)
    if measured and not same_cpu:
        timed = f"the baseline was timed on another CPU or thread count ({old.machine})"
        text = f"{timed}, so candidates only have to keep up with the unoptimized export"
        yield Difference("latency", text, fails=False)
    floors = {}
    for key, metrics in old.candidates.items():
        if metrics.speedup is None or key not in measured:
            continue
        if same_kernels or key.endswith("/fp32"):
            floors[key] = (metrics.speedup if same_cpu else min(metrics.speedup, 1)) * (1 - allowed)
        else:
            text = f"{key} is not gated: its speed depends on instructions that differ here"
            yield Difference("latency", text, fails=False)
    lost = {
        key: measured[key].high for key, floor in floors.items() if measured[key].is_below(floor)
    }
    for _ in range(BENCHMARK_RUNS - 1):
        if not lost:
            return
        log.info("%s looks slower: building and timing again", ", ".join(lost))
        measured = measure_again()
        confirmed = [key for key in lost if key in measured and measured[key].is_below(floors[key])]
        lost = {key: max(lost[key], measured[key].high) for key in confirmed}
    for key, best in lost.items():
        exports = find_backend(key.partition("/")[0]).reads_onnx
        yield Difference(
            "latency",
            f"{key}: {old.candidates[key].speedup:.2f}x -> {best:.2f}x the speed of the "
            f"{'unoptimized export' if exports else 'source model'}, under {floors[key]:.2f}x "
            f"in each of {BENCHMARK_RUNS} runs",
        )
