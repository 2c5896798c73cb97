"""Opening the best of a bundle's candidates that runs on this machine."""

import math
from collections.abc import Sequence

from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bundle.availability import nothing_runs
from hvexport.runtime.bundle.folder import Bundle, DamagedFileError
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.bundle.stored_parity import stored_parity
from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.machine import this_machine
from hvexport.runtime.progress import log

_advised_builds: set[str] = set()


def open_best(
    bundle: Bundle, target: str | None, name: str | None, threads: int | None, device: str | None
) -> tuple[Candidate, Session]:
    """Goes on to the target's next candidate, and then to the next target, until one runs.

    It says what it passed over, unless that is a runtime that is simply not installed.
    """
    problems: dict[str, HvexportError] = {}
    passed_over: list[str] = []
    for runtime in [target] if target else ranked_targets(bundle.manifest, name):
        backend = find_backend(runtime)
        candidates = _ranked_candidates(bundle.candidates([runtime]), bundle.manifest, name)
        try:
            backend.require()
        except InputError as error:
            problems[runtime] = error
            passed_over += [str(error)] * backend.runs_bundled_code
            continue
        for candidate in candidates:
            try:
                session = _open_checked(bundle, candidate, threads, device, name is not None)
            except DamagedFileError:
                raise
            except (InputError, SessionError) as error:
                if problems.setdefault(runtime, error) is error:
                    passed_over.append(f"{candidate.key} does not run here: {error}")
                continue
            if passed_over:
                log.warning("using %s, because %s", candidate.key, "; ".join(passed_over))
            if name is None and device is None and backend.runs_on_cpu:
                _advise_selecting(bundle.manifest, candidate)
            return candidate, session
    first, *others = problems.values()
    raise nothing_runs(map(str, problems.values())) if others else first


def _open_checked(
    bundle: Bundle, candidate: Candidate, threads: int | None, device: str | None, is_named: bool
) -> Session:
    """Checks the stored outputs, unless this candidate was selected and run on this very CPU."""
    manifest, was_run_here = bundle.manifest, False
    selection = manifest.selected.get(candidate.target)
    if selection and manifest.is_selected(candidate) and selection.machine.same_as(this_machine()):
        was_run_here = candidate.checked == "run" or selection.by == "bench"
        was_run_here &= device in (None, selection.device)
        if selection.by == "bench":
            threads = selection.threads if threads is None else threads
            device = device or selection.device
    session = bundle.open(candidate, threads, device)
    is_on_cpu = session.facts["device"].startswith("CPU")
    if was_run_here and is_on_cpu and find_backend(candidate.target).runs_on_cpu:
        return session
    samples = bundle.samples()
    parity = stored_parity(session, candidate, samples, manifest.budget, manifest.stored_task)
    if fallback := session.cpu_fallback:
        if fallback.is_main_work and not is_named:
            raise InputError(fallback.description)
        log.warning("%s: %s", candidate.key, fallback.description)
    if not parity.passed:
        raise CheckFailed(
            f"{candidate.key} gives wrong outputs on this machine ({'; '.join(parity.failures)})"
            ": run `bench --select` here to choose a candidate that passes"
        )
    return session


def _advise_selecting(manifest: Manifest, candidate: Candidate) -> None:
    """Once in a process for each bundle."""
    selection = manifest.selected.get(candidate.target)
    if not selection or len(manifest.kept) < 2 or manifest.build_id in _advised_builds:
        return
    if not selection.machine.same_cpu(this_machine()):
        _advised_builds.add(manifest.build_id)
        log.warning(
            "this bundle's selection was made on another kind of CPU (%s): "
            "`bench --select` here may find a faster candidate than %s",
            selection.machine.board or selection.machine.cpu,
            candidate.key,
        )


def _ranked_candidates(
    candidates: Sequence[Candidate], manifest: Manifest, name: str | None
) -> list[Candidate]:
    """The selected one, and then the fastest. Of those that were not timed, the most accurate."""
    if name is not None:
        matching = [item for item in candidates if item.name == name] or [
            item for item in candidates if _is_called(item, name)
        ]
        if not matching:
            names = ", ".join(item.name for item in candidates)
            raise InputError(f"the bundle has no candidate {name!r} for this target, only {names}")
        candidates = matching
    return sorted(
        candidates,
        key=lambda item: (
            not manifest.is_selected(item),
            item.role == "alternative",
            item.latency.p50_ms if item.latency else math.inf,
            item.accuracy.error if item.accuracy else math.inf,
        ),
    )


def ranked_targets(manifest: Manifest, name: str | None) -> list[str]:
    """The fastest first. Only those that have the named candidate, if any does."""

    def rank(target: str) -> tuple[bool, float, bool]:
        """Latencies that `bench` measured take priority over those of the build."""
        # Where nothing was timed reliably, the fused kernels are usually the fastest.
        is_stock = not find_backend(target).runs_bundled_code
        selection = manifest.selected.get(target)
        if selection and selection.latency_ms is not None:
            return False, selection.latency_ms, is_stock
        timed = [] if manifest.busy else [item for item in manifest.kept if item.target == target]
        times = [item.latency.p50_ms for item in timed if item.latency]
        return True, min(times, default=math.inf), is_stock

    named = (item.target for item in manifest.kept if _is_called(item, name))
    return sorted(dict.fromkeys(named) or manifest.targets, key=rank)


def _is_called(candidate: Candidate, name: str | None) -> bool:
    return name in (candidate.name, candidate.precision, candidate.shown_precision)
