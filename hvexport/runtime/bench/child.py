"""Running candidates in a new Python process, with the request and the answer in a folder."""

import json
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.records import dumps, from_json
from hvexport.runtime.tensor_spec import Array

# The package's parent may be `bench.pyz` itself. It goes first, ahead of the working folder.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; from pathlib import Path; "
    "from {module} import {function} as main; main(Path(sys.argv[2]))"
)


@dataclass(frozen=True)
class Job:
    """A session to open. `files` has each file's role and path."""

    target: str
    files: list[tuple[str, str]]
    settings: dict[str, Any]
    threads: int | None
    device: str | None

    def open(self, profile: bool = False) -> Session:
        return open_session(
            self.target,
            [ModelFile(role, Path(name)) for role, name in self.files],
            threads=self.threads,
            settings=self.settings,
            device=self.device,
            profile=profile,
        )


def run_child(
    main: Callable[[Path], None], folder: Path, jobs: Sequence[Job], feeds: Mapping[str, Array]
) -> str | None:
    """Calls `main(folder)` in a new process. Returns why that process failed, if it did."""
    np.savez(folder / "feeds.npz", *feeds.values())
    (folder / "request.json").write_text(dumps({"jobs": jobs, "inputs": list(feeds)}))
    start = _START.format(module=main.__module__, function=main.__name__)
    command = [sys.executable, "-c", start, str(Path(__file__).parents[3]), str(folder)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return None
    last_line = done.stderr.strip().rpartition("\n")[2]
    if done.returncode < 0:
        ending = f"...{last_line[-80:]}" if len(last_line) > 80 else last_line
        return ": ".join(filter(None, [signal.strsignal(-done.returncode), ending]))
    return last_line or f"exit status {done.returncode}"


def read_request(folder: Path) -> tuple[list[Job], dict[str, Array]]:
    request = json.loads((folder / "request.json").read_bytes())
    feeds = dict(zip(request["inputs"], np.load(folder / "feeds.npz").values(), strict=True))
    return from_json(list[Job], request["jobs"], "the request"), feeds
