"""Peak memory and a kernel profile, measured in a subprocess that loads only one model."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Kernel, SessionError
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.machine import peak_memory_mb
from hvexport.runtime.records import dumps, from_json
from hvexport.runtime.tensor_spec import Array

# The package's parent may be `bench.pyz` itself. It goes first, ahead of the working folder.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from hvexport.runtime.bench.probe import _child_main; _child_main(sys.argv[2])"
)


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
            paths.append((role, content if isinstance(content, Path) else folder / role))
            if isinstance(content, bytes):
                (folder / role).write_bytes(content)
        np.savez(folder / "feeds.npz", *feeds.values())
        options = {"threads": threads, "settings": candidate.settings, "device": device}
        request = {"target": candidate.target, "files": paths, "inputs": list(feeds)}
        (folder / "request.json").write_text(dumps(request | {"options": options}))
        command = [sys.executable, "-c", _START, str(Path(__file__).parents[3]), scratch]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise SessionError(cause)
        return from_json(Probe, json.loads((folder / "probe.json").read_bytes()), "a profile")


def _child_main(scratch: str) -> None:
    folder = Path(scratch)
    request = json.loads((folder / "request.json").read_bytes())
    feeds = dict(zip(request["inputs"], np.load(folder / "feeds.npz").values(), strict=True))
    files = [ModelFile(role, Path(name)) for role, name in request["files"]]
    session = open_session(request["target"], files, profile=True, **request["options"])
    session.run(feeds)
    peak = peak_memory_mb()  # before the profile's own records pile up
    (folder / "probe.json").write_text(dumps(Probe(peak, session.profile(feeds))))
