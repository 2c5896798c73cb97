"""Selecting the candidate that `load` takes on each target."""

from hvexport.options.build import BuildOptions
from hvexport.runtime.bundle.manifest import Manifest, Selection, default_candidate
from hvexport.targets.registry import TARGETS


def select_candidates(manifest: Manifest, options: BuildOptions) -> None:
    for target in manifest.targets:
        own = [item for item in manifest.kept if item.target == target]
        kept = [item for item in own if item.role != "alternative"]
        if others := [item.key for item in own if item.role == "alternative"]:
            manifest.notes.append(
                f"kept for other CPUs, where `bench --select` may choose them: {', '.join(others)}"
            )
        eligible = [item for item in kept if item.precision in options.named_precisions] or kept
        times = {item.name: item.latency.p50_ms for item in eligible if item.latency}
        if len(times) < len(eligible):
            preferred = (item for item in eligible if item.name == TARGETS[target].untimed_choice)
            best = next(preferred, eligible[-1]).name
            manifest.notes.append(
                f"{target}: nothing was timed; run bench.pyz --select on the device"
            )
        elif manifest.busy:
            best = default_candidate(eligible).name
        else:
            best = min(times, key=times.__getitem__)
            if not options.named_precisions and not best.startswith("int8") and "int8" in times:
                manifest.notes.append(f"{target}: INT8 is no faster here, so {best} is selected")
        manifest.selected[target] = Selection(best, manifest.machine, options.threads)
