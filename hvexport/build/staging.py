"""Writes a bundle in a staging folder beside its destination, then swaps the two folders."""

import ctypes
import os
import shutil
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hvexport.export.workspace import ASIDE, workspace
from hvexport.runtime.bundle import folder as layout
from hvexport.runtime.bundle.folder import Bundle, Sample
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.bundle.pyz import pack_runtime
from hvexport.runtime.bundle.trust import record_as_built_here
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BUNDLE_FORMAT

_GIT_ATTRIBUTES = "# These files are hashed, so Git must not change their line endings.\n* -text\n"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


class Staging:
    """A bundle that is being written. Write its files at `path(name)`, then `publish` it."""

    def __init__(self, destination: Path, work: Path) -> None:
        self.destination, self.folder, self._aside = destination, work / "new", work / ASIDE
        self.scratch = work  # on the bundle's disk; if this build is killed, the next clears it
        self.folder.mkdir(parents=True)

    def path(self, name: str) -> Path:
        path = layout.inside(self.folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def publish(self, manifest: Manifest, samples: Sequence[Sample]) -> Bundle:
        """Moves the bundle into place, with `model.onnx`, any table and the kept candidates."""
        for candidate in manifest.candidates:
            if candidate.rejected is not None:
                candidate.files, candidate.roles = [], []
        layout.check_manifest(manifest, self.folder)
        self.path(layout.STORED).write_bytes(layout.pack_samples(manifest, samples))
        self.path(layout.BENCH).write_bytes(pack_runtime())
        names = {layout.PORTABLE, layout.STORED, layout.BENCH}
        names.update(name for candidate in manifest.kept for name in candidate.files)
        if (self.folder / layout.TABLE).exists():
            names.add(layout.TABLE)
        self._keep_only(names)
        manifest.hashes = {name: layout.file_hash(self.folder / name) for name in sorted(names)}
        manifest.build_id = uuid.uuid4().hex
        layout.write_manifest(manifest, self.folder)
        Bundle(self.folder)  # never replace a bundle with one that does not read back
        record_as_built_here(manifest)
        if self.destination.exists():
            self._carry_over_users_files()
        if not (attributes := self.folder / ".gitattributes").exists():
            attributes.write_text(_GIT_ATTRIBUTES)
        if self.destination.exists():
            self._swap()
        else:
            self.folder.rename(self.destination)
        return Bundle(self.destination)

    def _keep_only(self, names: set[str]) -> None:
        for path in sorted(self.folder.rglob("*"), reverse=True):
            if path.is_dir():
                if not any(path.iterdir()):
                    path.rmdir()
            elif path.relative_to(self.folder).as_posix() in names:
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            else:
                path.unlink()

    def _carry_over_users_files(self) -> None:
        ours = {self.destination / name for name in _our_files(self.destination)}
        our_folders = {path.parent for path in ours}
        for path in sorted(self.destination.rglob("*")):
            copy = self.folder / path.relative_to(self.destination)
            if path.is_dir() and not path.is_symlink():
                if path not in our_folders:
                    copy.mkdir(parents=True, exist_ok=True)
                    shutil.copymode(path, copy)
            elif path not in ours:
                if copy.exists():
                    raise InputError(
                        f"{path} was not written by hvexport, and is in the way: move it"
                    )
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, copy, follow_symlinks=False)
        shutil.copymode(self.destination, self.folder)

    def _swap(self) -> None:
        if sys.platform == "linux":
            new, old = os.fsencode(self.folder), os.fsencode(self.destination)
            if ctypes.CDLL(None).renameat2(_AT_FDCWD, new, _AT_FDCWD, old, _RENAME_EXCHANGE) == 0:
                return
        # No atomic exchange here. If this swap is interrupted, the next build undoes it.
        self.destination.rename(self._aside)
        self.folder.rename(self.destination)


@contextmanager
def stage_bundle(destination: str | os.PathLike[str]) -> Iterator[Staging]:
    """Enter this before the build starts, so that an unusable `destination` is refused at once.

    `destination` is not touched until `Staging.publish`, whatever goes wrong. A second build of
    the same destination waits for the first.
    """
    destination = Path(destination).resolve()
    check_destination(destination)
    with workspace(destination) as work:
        yield Staging(destination, work)


def check_destination(destination: Path) -> None:
    destination = destination.resolve()
    if destination.is_file():
        raise InputError(f"{destination} is a file, and a bundle is a folder: choose another -o")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"{destination} is in use as a working folder or mount point, and a bundle is "
            f"replaced whole: name a new folder, such as -o {destination / 'bundle'}"
        )
    _our_files(destination)


def _our_files(folder: Path) -> list[str]:
    """The files that a build may replace in `folder`, which must be empty or a bundle."""
    if not folder.exists() or not any(folder.iterdir()):
        return []
    if not (folder / layout.MANIFEST).is_file():
        raise InputError(f"{folder} holds files and is not a bundle: choose a new or empty folder")
    try:
        data = BUNDLE_FORMAT.read_as_stored(folder / layout.MANIFEST)
    except InputError as error:
        raise InputError(f"{error}; remove {folder} yourself, or choose another -o") from error
    return [layout.MANIFEST, *data.get("hashes", ())]
