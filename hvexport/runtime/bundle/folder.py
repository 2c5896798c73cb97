"""Reading a bundle: a folder of model files that `bundle.json` describes and hashes."""

import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hvexport.runtime.backends.plugins import has_plugin
from hvexport.runtime.backends.registry import BACKENDS, find_backend, open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.bundle.trust import has_machine_code, is_running_from, was_built_here
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BUNDLE_FORMAT
from hvexport.runtime.records import dumps, from_json, to_json, write_atomically
from hvexport.runtime.tasks.budget import PRECISIONS
from hvexport.runtime.tensor_spec import Array

MANIFEST, PORTABLE, STORED, BENCH = "bundle.json", "model.onnx", "reference.npz", "bench.pyz"
TABLE = "calibration.json"

Sample = tuple[dict[str, Array], dict[str, Array]]
"""Inputs, and the source model's outputs for them."""

_HINT = "copy the bundle again, or rebuild it"
# Some runtime settings read or write an arbitrary path, so a bundle may not use them.
_PATH_SETTING = re.compile(r"file|profiling$|path|folder|dir$", re.IGNORECASE)


class DamagedFileError(InputError):
    """A file of the bundle is missing or changed, which no other target should hide."""


class Bundle:
    """A bundle on disk. Each file is checked against its hash before it is first used.

    With `trust`, its machine code may run even if someone else built it.
    """

    def __init__(self, folder: str | os.PathLike[str], trust: bool = False) -> None:
        path = Path(folder)
        self.folder = path.parent if path.name == MANIFEST else path
        self._trust = trust or is_running_from(self.folder.resolve() / BENCH)
        self._intact: set[str] = set()
        where = self.folder / MANIFEST
        if not where.is_file():
            fault = f"has no {MANIFEST}" if self.folder.exists() else "does not exist"
            raise InputError(f"{folder} {fault}: name a folder written by `hvexport build`")
        data = BUNDLE_FORMAT.read_as_stored(where)
        intact = data.pop("digest", None) == _digest(data)
        data = BUNDLE_FORMAT.upgrade(data) if intact else data
        self.manifest = from_json(Manifest, data, str(where))
        check_manifest(self.manifest, self.folder)
        if not intact:
            raise InputError(f"{where} was edited, and no longer matches its hash: {_HINT}")

    def path(self, name: str) -> Path:
        """The path of one of the bundle's files, once it has matched its hash."""
        path = inside(self.folder, name)
        if name not in self._intact:
            if not path.is_file():
                raise DamagedFileError(f"{path} is missing: {_HINT}")
            if not _matches(path, self.manifest.hashes.get(name)):
                raise DamagedFileError(f"{path} is truncated or edited (hash mismatch): {_HINT}")
            self._intact.add(name)
        return path

    def owns(self, path: Path) -> bool:
        names = (MANIFEST, *self.manifest.hashes)
        return any((self.folder / name).resolve() == path.resolve() for name in names)

    def check_files(self) -> None:
        for name in self.manifest.hashes:
            self.path(name)

    def candidates(self, targets: Iterable[str]) -> list[Candidate]:
        """The candidates kept for `targets`, each of which must have some."""
        found = []
        for target in dict.fromkeys(targets):
            find_backend(target)
            if target not in self.manifest.targets:
                raise InputError(
                    f"{self.folder} holds {', '.join(self.manifest.targets)} but no {target} "
                    f"model: build it with --target {target}"
                )
            found += [item for item in self.manifest.kept if item.target == target]
        return found

    def trust(self) -> None:
        self._trust = True

    def trust_if_named(self, targets: Iterable[str]) -> None:
        """Naming a target that is all machine code is a request to run that code.

        Naming ONNX Runtime or OpenVINO is not, since their stock candidates need none.
        """
        self._trust |= any(find_backend(target).runs_bundled_code for target in targets)

    def trusts(self, candidate: Candidate) -> bool:
        has_code = has_machine_code(candidate)
        return self._trust or not has_code or was_built_here(self.manifest, candidate)

    def require(self, candidate: Candidate, rebuild: bool = False) -> None:
        """Raises an `InputError` that says why the candidate cannot run here, if it cannot.

        With `rebuild`, whatever it lacks on this machine is first compiled.
        """
        backend = find_backend(candidate.target)
        backend.require()
        if not self.trusts(candidate):
            name = candidate.key if has_plugin(candidate.roles) else backend.name
            raise InputError(
                f"{name} is machine code that you did not build: if you trust this "
                f"bundle, give --trust, or trust=True"
            )

        def locate(position: int) -> Path:
            return self.path(candidate.files[position])

        if rebuild:
            backend.rebuild(candidate.roles, locate)
        backend.require_files(candidate.roles, locate)

    def open(
        self,
        candidate: Candidate,
        threads: int | None = None,
        device: str | None = None,
        timed: bool = True,
    ) -> Session:
        self.require(candidate)
        return open_session(
            candidate.target,
            candidate.model_files(self.path),
            threads=threads,
            settings=candidate.settings,
            device=device,
            timed=timed,
        )

    def samples(self) -> list[Sample]:
        inputs, outputs = self.manifest.inputs, self.manifest.outputs
        with np.load(self.path(STORED)) as arrays:
            return [
                (
                    {spec.name: arrays[f"{n}.input{i}"] for i, spec in enumerate(inputs)},
                    {spec.name: arrays[f"{n}.output{i}"] for i, spec in enumerate(outputs)},
                )
                for n in range(len(arrays) // (len(inputs) + len(outputs)))
            ]

    def add_file(self, name: str, content: bytes) -> None:
        """Write a new file. Call this while `editing`."""
        write_atomically(inside(self.folder, name), content)
        self.manifest.hashes[name] = hashlib.sha256(content).hexdigest()

    @contextmanager
    def editing(self) -> Iterator[Manifest]:
        """Locks the bundle, yields its current manifest, and saves that on exit."""
        with _locked(self.folder):
            current = Bundle(self.folder).manifest
            if current.build_id != self.manifest.build_id:
                raise InputError(f"{self.folder} was rebuilt in the meantime: run this again")
            self.manifest = current
            yield current
            write_manifest(current, self.folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":  # Windows cannot lock a folder
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def write_manifest(manifest: Manifest, folder: Path) -> None:
    data = BUNDLE_FORMAT.header | to_json(manifest)
    write_atomically(folder / MANIFEST, dumps(data | {"digest": _digest(data)}).encode())


def pack_samples(manifest: Manifest, samples: Sequence[Sample]) -> bytes:
    arrays: dict[str, Any] = {}
    for n, (feeds, outputs) in enumerate(samples):
        arrays |= {f"{n}.input{i}": feeds[spec.name] for i, spec in enumerate(manifest.inputs)}
        arrays |= {f"{n}.output{i}": outputs[spec.name] for i, spec in enumerate(manifest.outputs)}
    packed = io.BytesIO()
    np.savez(packed, **arrays)
    return packed.getvalue()


def check_manifest(manifest: Manifest, folder: Path) -> None:
    """Refuse a manifest that reaches outside `folder` or contradicts itself."""
    for name in (*manifest.hashes, *(name for item in manifest.kept for name in item.files)):
        inside(folder, name)
    keys = [candidate.key for candidate in manifest.kept]
    for item in manifest.kept:
        if any(_PATH_SETTING.search(key) for key in item.settings):
            raise InputError(f"{item.key} has a runtime setting that names a path: {_HINT}")
        known = item.target in BACKENDS and item.precision in PRECISIONS
        has_roles = manifest.format_version == 1 or len(item.roles) == len(item.files)
        if not known or not item.files or not has_roles or keys.count(item.key) > 1:
            raise InputError(f"{folder / MANIFEST} has a bad entry for {item.key}: {_HINT}")
    for target, selection in manifest.selected.items():
        if f"{target}/{selection.candidate}" not in keys:
            raise InputError(f"{folder / MANIFEST} selects a missing {target} model: {_HINT}")


def inside(folder: Path, name: str) -> Path:
    path = folder / name
    relative = not re.search(r"^/|[\\:\0]|(^|/)\.\.(/|$)", name)
    if not relative or folder.resolve() not in path.resolve().parents:
        raise InputError(f"{name!r} points outside the bundle {folder}: {_HINT}")
    return path


def file_hash(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _matches(path: Path, expected: str | None) -> bool:
    """Git may check a text file out with other line endings, which does not count as an edit."""
    if file_hash(path) == expected:
        return True
    if path.suffix not in (".xml", ".json"):
        return False
    unix = path.read_bytes().replace(b"\r\n", b"\n")
    texts = (unix, unix.replace(b"\n", b"\r\n"))
    return any(hashlib.sha256(text).hexdigest() == expected for text in texts)


def _digest(data: object) -> str:
    """Hashes the values and not the text, so that line endings do not matter."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()
