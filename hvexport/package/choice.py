"""Which of a bundle's candidates a package can hold."""

import math
from dataclasses import replace

from hvexport.package.base import Format
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Candidate, Manifest, default_candidate
from hvexport.runtime.errors import InputError


def only_usable(
    bundle: Bundle, kind: Format, target: str | None, name: str | None
) -> dict[str, str]:
    """Leaves in the opened manifest only the candidates that the format takes.

    If a target's selected candidate goes, its best other one is selected. The result has a note
    for each such target.
    """
    manifest, notes = bundle.manifest, {}
    takes = f"{kind.name} takes {' or '.join(kind.targets)}"
    if target is not None and target not in kind.targets:
        raise InputError(f"{takes}, not {target}: choose another --target or --format")
    asked = bundle.candidates([target]) if target else manifest.kept
    if not (usable := list(filter(kind.takes, asked))):
        raise InputError(
            f"{takes}, and {bundle.folder} holds only {', '.join(item.key for item in asked)}: "
            f"build it with --target {next(iter(kind.targets))}"
        )
    if name is not None and not (usable := _named(usable, name)):
        names = ", ".join(item.key for item in filter(kind.takes, asked))
        raise InputError(f"there is no candidate {name!r} for {kind.name}, only {names}")
    selected = {}
    for own, selection in manifest.selected.items():
        others = [item for item in usable if item.target == own]
        if any(map(manifest.is_selected, others)):
            selected[own] = selection
        elif others and name is None:
            best = _best(others, manifest)
            selected[own] = replace(selection, candidate=best.name, by="build")
            notes[own] = f"{own}/{selection.candidate} needs a plugin, so {best.key} was taken."
    bundle.manifest = replace(manifest, candidates=usable, selected=selected)
    return notes


def for_server(manifest: Manifest, kind: Format) -> Candidate:
    """The server's machine is unknown, so this goes by the format's preference and runs nothing."""
    target = next(own for own in kind.targets if own in manifest.targets)
    candidates = [item for item in manifest.kept if item.target == target]
    return next(filter(manifest.is_selected, candidates), None) or _best(candidates, manifest)


def _named(candidates: list[Candidate], name: str) -> list[Candidate]:
    by_precision = [item for item in candidates if name in (item.precision, item.shown_precision)]
    return [item for item in candidates if name in (item.name, item.key)] or by_precision


def _best(candidates: list[Candidate], manifest: Manifest) -> Candidate:
    if manifest.busy or not any(item.latency for item in candidates):
        return default_candidate(candidates)
    return min(candidates, key=lambda item: item.latency.p50_ms if item.latency else math.inf)
