"""Peak memory and a kernel profile, measured in a subprocess that loads only one model."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.session import Kernel, SessionError
from hvexport.runtime.bench.child import Job, read_request, run_child
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.machine import peak_memory_mb
from hvexport.runtime.records import dumps, from_json
from hvexport.runtime.tensor_spec import Array


@dataclass(frozen=True)
class Probe:
    peak_mb: float | None
    kernels: list[Kernel]


def probe(
    candidate: Candidate,
    files: Sequence[ModelFile],
    feeds: Mapping[str, Array],
    threads: int | None,
    device: str | None,
) -> Probe:
    """`files` are the candidate's, and any engine that was just built from them."""
    with tempfile.TemporaryDirectory(prefix="hvexport-") as scratch:
        folder, paths = Path(scratch), []
        for role, content in files:
            paths.append((role, str(content if isinstance(content, Path) else folder / role)))
            if isinstance(content, bytes):
                (folder / role).write_bytes(content)
        job = Job(candidate.target, paths, candidate.settings, threads, device)
        if cause := run_child(_measure, folder, [job], feeds):
            raise SessionError(cause)
        return from_json(Probe, json.loads((folder / "probe.json").read_bytes()), "a profile")


def _measure(folder: Path) -> None:
    (job,), feeds = read_request(folder)
    session = job.open(profile=True)
    session.run(feeds)
    peak = peak_memory_mb()  # before the profile's own records pile up
    (folder / "probe.json").write_text(dumps(Probe(peak, session.profile(feeds))))
