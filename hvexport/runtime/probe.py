"""Peak memory and a kernel profile, taken in a process that holds one model and nothing else."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvexport.runtime.machine import peak_memory_mb
from hvexport.runtime.manifest import Candidate
from hvexport.runtime.records import dumps, from_json
from hvexport.runtime.sessions import Array, Kernel, SessionError, open_session

# The package's parent may be `bench.pyz` itself. It goes first, ahead of the working folder.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from hvexport.runtime.probe import answer; answer(sys.argv[2])"
)


@dataclass(frozen=True)
class Probe:
    peak_mb: float | None
    kernels: list[Kernel]


def probe(
    candidate: Candidate,
    model: Path | bytes,
    feeds: Mapping[str, Array],
    threads: int | None,
    device: str | None,
) -> Probe:
    """`model` is the candidate's file, or an engine just built from it."""
    with tempfile.TemporaryDirectory(prefix="hvexport-") as scratch:
        folder = Path(scratch)
        if isinstance(model, bytes):
            (folder / "built.engine").write_bytes(model)
            model = folder / "built.engine"
        np.savez(folder / "feeds.npz", *feeds.values())
        options = {"threads": threads, "settings": candidate.settings, "device": device}
        request = {"target": candidate.target, "model": model, "inputs": list(feeds)}
        (folder / "request.json").write_text(dumps(request | {"options": options}))
        command = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), scratch]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise SessionError(cause)
        return from_json(Probe, json.loads((folder / "probe.json").read_bytes()), "a profile")


def answer(scratch: str) -> None:
    folder = Path(scratch)
    request = json.loads((folder / "request.json").read_bytes())
    feeds = dict(zip(request["inputs"], np.load(folder / "feeds.npz").values(), strict=True))
    model = Path(request["model"])
    session = open_session(request["target"], model, profile=True, **request["options"])
    session.run(feeds)
    peak = peak_memory_mb()  # before the profile's own records pile up
    (folder / "probe.json").write_text(dumps(Probe(peak, session.profile(feeds))))
