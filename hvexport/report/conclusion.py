"""The sentence that ends a build."""

import math
import shlex
from pathlib import Path

from hvexport.runtime.bundle.loading import ranked_targets
from hvexport.runtime.bundle.manifest import Candidate, Manifest


def conclusion(manifest: Manifest, folder: Path) -> str:
    """What `load` will take, how fast and how accurate that is, and what to run next."""
    selected = {item.target: item for item in manifest.kept if manifest.is_selected(item)}
    chosen = selected[ranked_targets(manifest, None)[0]]
    command = _next_command(chosen, manifest).format(shlex.quote(str(folder)))
    return (
        f"Selected {chosen.key}, {_speed(chosen, manifest)}, {_accuracy(chosen, manifest)}; "
        f"next, run `hvexport {command}`."
    )


def _latency(candidate: Candidate, manifest: Manifest) -> float:
    return candidate.latency.p50_ms if candidate.latency and not manifest.busy else math.inf


def _speed(chosen: Candidate, manifest: Manifest) -> str:
    if (latency := _latency(chosen, manifest)) == math.inf:
        return "a default, since the machine was busy" if chosen.latency else "which was not timed"
    if (reference := manifest.reference).latency is None:
        return f"which takes {latency:.2f} ms"
    return f"which is {reference.latency.p50_ms / latency:.1f}x as fast as {reference.name}"


def _accuracy(chosen: Candidate, manifest: Manifest) -> str:
    if (accuracy := chosen.accuracy) is None:
        return "with its accuracy unchecked"
    parts, source = [], manifest.reference.name
    for name, (heading, style) in manifest.task.columns.items():
        if (value := accuracy.metrics.get(name)) is not None:
            reference = accuracy.metrics.get(f"reference_{name}")
            against = "" if reference is None else f" ({source}: {reference:{style}})"
            parts.append(f"{value:{style}} {heading}{against}")
    measured = " and ".join(parts) or f"an output error of {accuracy.error:.2g}"
    return f"with {measured}" + " in simulation" * (chosen.checked == "simulated")


def _next_command(chosen: Candidate, manifest: Manifest) -> str:
    if chosen.accuracy is None:
        return "verify {} --val IMAGES"
    takes_an_image = manifest.preprocessing is not None and len(manifest.inputs) == 1
    if _latency(chosen, manifest) < math.inf and takes_an_image:
        return "predict {} IMAGE"
    return "bench {} --select"
