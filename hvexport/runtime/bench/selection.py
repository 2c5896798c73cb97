"""Benchmarking a bundle here or on another machine, and saving the results."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from hvexport.runtime.backends.base import ENGINE
from hvexport.runtime.bench.measure import BenchOptions, Engines, measure
from hvexport.runtime.bench.remote import Remote, measure_remotely
from hvexport.runtime.bench.results import BenchResult, check_replaceable
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Selection
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log


def bench(
    bundle: str | os.PathLike[str],
    *,
    targets: Sequence[str] = (),
    threads: int | Sequence[int] = (),
    batches: int | Sequence[int] = (),
    device: str | None = None,
    provider: str | None = None,
    seconds: float = BenchOptions.seconds,
    select: bool = False,
    ssh: str | Remote | None = None,
    output: str | os.PathLike[str] | None = None,
    trust: bool = False,
) -> BenchResult:
    """Check and time every candidate, and name the fastest that passes on each target.

    With `select`, those become the bundle's selected candidates. The result is also written as
    JSON, to `output` or into the bundle's `results` folder. `trust` lets machine code run that
    someone else built.
    """
    options = BenchOptions(
        list(targets), _as_list(threads), _as_list(batches), device, provider, seconds
    )
    opened, file = Bundle(bundle, trust), None if output is None else Path(output)
    if file and (file.is_dir() or file.suffix != ".json" or opened.owns(file)):
        raise InputError(f"the results cannot go to {file}: name a separate .json file")
    if file:
        check_replaceable(file)
    opened.check_files()
    if ssh is None:
        result, engines = measure(opened, options)
    else:
        remote = Remote(ssh) if isinstance(ssh, str) else ssh
        result, engines = measure_remotely(opened, options, remote)
    if select and result.fastest:
        with opened.editing():
            _select(opened, result, engines)
        result.selected = True
    _check_selected(opened, result)
    try:
        log.info("wrote %s", result.save(opened.folder, file))
    except OSError as error:
        if file:
            raise
        log.warning("the results were not saved (%s): name a file with -o", error.strerror)
    return result


def _select(bundle: Bundle, result: BenchResult, engines: Engines) -> None:
    for candidate in bundle.manifest.kept:
        choice = result.fastest.get(candidate.target)
        if choice is None or choice.candidate != candidate.name:
            continue
        earlier = bundle.manifest.selected.get(candidate.target)
        if (
            result.busy
            and earlier
            and earlier.by == "bench"
            and earlier.candidate == candidate.name
        ):
            continue
        if engine := engines.get(candidate.key):
            # A new name, so that the bundle stays valid until the manifest is replaced.
            model, tag = PurePosixPath(candidate.files[0]), hashlib.sha256(engine).hexdigest()[:8]
            name = str(model.with_name(f"{model.stem}.{tag}.engine"))
            bundle.add_file(name, engine)
            others = [
                pair
                for pair in zip(candidate.files, candidate.roles, strict=True)
                if pair[0] != name
            ]
            candidate.files, candidate.roles = map(list, zip(*others, (name, ENGINE), strict=True))
        bundle.manifest.selected[candidate.target] = Selection(
            candidate.name,
            result.machine,
            choice.threads,
            choice.device,
            "bench",
            None if result.busy else choice.latency_ms,
        )


def _check_selected(bundle: Bundle, result: BenchResult) -> None:
    """Fails the run if a selected candidate fails here, since `load` would use it."""
    failed = {item.key for item in result.measurements if item.failures}
    for candidate in filter(bundle.manifest.is_selected, bundle.manifest.kept):
        if candidate.key in failed and candidate.target in result.fastest:
            result.passed = False
            result.notes.append(f"the selected {candidate.key} fails here: run with --select")


def _as_list(values: int | Sequence[int]) -> list[int]:
    return [values] if isinstance(values, int) else list(values)
