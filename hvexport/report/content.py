"""The content of a report, independent of its format."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.report.build_table import bundle_notes, bundle_rows
from hvexport.report.worst_images import WorstImages, stored_worst_images
from hvexport.runtime.bench import results
from hvexport.runtime.bench.results import BenchResult, Measurement
from hvexport.runtime.bench.timing import Latency
from hvexport.runtime.bundle.folder import MANIFEST, Bundle
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import Machine
from hvexport.runtime.progress import log
from hvexport.runtime.table import Row


@dataclass(frozen=True)
class Timed:
    """A point in the charts. `error` is the build's validation error, if it has one."""

    label: str
    precision: str
    latency: Latency
    error: float | None
    selected: bool


@dataclass(frozen=True)
class Run:
    """The measurements from one run of `build` or `bench`."""

    command: str
    place: str
    machine: Machine
    rows: list[Row]
    notes: list[str]
    timed: list[Timed]
    profiles: list[Measurement]
    starred: str
    """What the `*` in its table marks."""


@dataclass(frozen=True)
class Section:
    folder: Path
    manifest: Manifest
    runs: list[Run]
    worst_images: WorstImages

    @property
    def layered(self) -> list[Candidate]:
        """For each target, the candidate whose layers are shown: the selected one if it has any."""
        with_layers = [item for item in self.manifest.kept if item.layers]
        shown = {item.target: item for item in with_layers}
        shown |= {item.target: item for item in filter(self.manifest.is_selected, with_layers)}
        return list(shown.values())


def gather(sources: Sequence[str | os.PathLike[str]], images: bool) -> list[Section]:
    """A section for each bundle, with its own `results` and any result files among `sources`."""
    paths = list(dict.fromkeys(map(Path, sources)))
    files = [path for path in paths if path.is_file() and path.name != MANIFEST]
    bundles = [Bundle(path) for path in paths if path not in files]
    if not bundles:
        raise InputError("name at least one bundle: a result file needs the bundle it came from")
    named = {path.resolve(): results.read_result(path) for path in files}
    for path, result in named.items():
        if all(result.build_id != bundle.manifest.build_id for bundle in bundles):
            raise InputError(f"{path} is from another build of {result.model}: run bench again")
    sections = []
    for bundle in bundles:
        bundle.check_files()
        manifest = bundle.manifest
        found = (_stored_results(bundle) | named).values()
        runs = [_bench_run(r, manifest) for r in found if r.build_id == manifest.build_id]
        worst = stored_worst_images(manifest.build_id) if images else {}
        sections.append(Section(bundle.folder, manifest, [_build_run(bundle), *runs], worst))
    return sections


def _stored_results(bundle: Bundle) -> dict[Path, BenchResult]:
    found = {}
    for path in sorted((bundle.folder / results.FOLDER).glob("*.json")):
        try:
            found[path.resolve()] = result = results.read_result(path)
        except InputError as error:
            log.warning("left out: %s", error)
            continue
        if result.build_id != bundle.manifest.build_id:
            log.warning("left out: %s is from an earlier build", path)
    return found


def _build_run(bundle: Bundle) -> Run:
    manifest, reference = bundle.manifest, bundle.manifest.reference
    timed = [
        Timed(c.key, c.shown_precision, c.latency, _error(c), manifest.is_selected(c))
        for c in manifest.kept
        if c.latency
    ]
    if reference.latency:
        timed.insert(0, Timed(reference.name, "fp32", reference.latency, None, False))
    place = str(manifest.machine) + (f", threads: {manifest.threads}" if manifest.threads else "")
    rows = bundle_rows(manifest, bundle.folder)
    return Run(
        "build", place, manifest.machine, rows, bundle_notes(manifest), timed, [], "selected"
    )


def _bench_run(result: BenchResult, manifest: Manifest) -> Run:
    errors = {item.key: _error(item) for item in manifest.kept}
    settings = {(item.threads, item.batch) for item in result.measurements}
    timed = [
        Timed(
            item.key + f" t{item.threads or '-'} b{item.batch}" * (len(settings) > 1),
            item.precision,
            item.latency,
            errors.get(item.key, item.error),
            result.is_fastest(item),
        )
        for item in result.measurements
        if item.latency
    ]
    profiles = [item for item in result.measurements if result.is_fastest(item) and item.modules]
    rows, notes = results.result_rows(result), results.result_notes(result)
    starred = "default choice" if result.busy else "fastest that passes"
    return Run("bench", result.place, result.machine, rows, notes, timed, profiles, starred)


def _error(candidate: Candidate) -> float | None:
    return candidate.accuracy.error if candidate.accuracy else None
