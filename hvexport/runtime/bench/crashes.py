"""Finding the candidates that crash their runtime, in a process that can be lost."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.bench.child import Job, read_request, run_child
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.progress import log

_RUNNING = "running"


def find_crashes(
    bundle: Bundle,
    candidates: Sequence[Candidate],
    threads: int | None,
    devices: Mapping[str, str | None],
) -> dict[str, str]:
    """What happened to each candidate that kills the process that loads and runs it, by key.

    One process tries them all, and a new one goes on after a crash. Engines are left out, since
    each would have to be built twice.
    """
    jobs = {}
    for item in candidates:
        if not find_backend(item.target).runs_on_cpu or not bundle.trusts(item):
            continue
        files = [(role, str(path)) for role, path in item.model_files(bundle.path)]
        jobs[item.key] = Job(item.target, files, item.settings, threads, devices.get(item.target))
    waiting, crashes, feeds = list(jobs), {}, bundle.samples()[0][0]
    while waiting:
        log.info("trying %d models in a separate process", len(waiting))
        with tempfile.TemporaryDirectory(prefix="hvexport-") as scratch:
            cause = run_child(_try_each, Path(scratch), [jobs[key] for key in waiting], feeds)
            if cause is None or not Path(scratch, _RUNNING).exists():
                break
            position = int(Path(scratch, _RUNNING).read_text())
        crashes[waiting[position]] = f"it crashed the runtime ({cause})"
        waiting = waiting[position + 1 :]
    return crashes


def _try_each(folder: Path) -> None:
    jobs, feeds = read_request(folder)
    for position, job in enumerate(jobs):
        (folder / _RUNNING).write_text(str(position))
        with suppress(Exception):  # the parent will meet the same error, and can report it
            job.open().run(feeds)
    (folder / _RUNNING).unlink()
