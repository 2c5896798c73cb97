"""Writes a bundle in a staging folder beside its destination, then swaps the two folders."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hvexport.export.replacement import carry_over_users_files, check_replaceable, move_into_place
from hvexport.export.workspace import ASIDE, workspace
from hvexport.runtime.bundle import folder as layout
from hvexport.runtime.bundle.folder import Bundle, Sample
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.bundle.pyz import pack_runtime
from hvexport.runtime.bundle.trust import record_as_built_here
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BUNDLE_FORMAT

_GIT_ATTRIBUTES = "# These files are hashed, so Git must not change their line endings.\n* -text\n"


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
        carry_over_users_files(self.destination, self.folder, _our_files(self.destination))
        if not (attributes := self.folder / ".gitattributes").exists():
            attributes.write_text(_GIT_ATTRIBUTES)
        move_into_place(self.folder, self.destination, self._aside)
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
    check_replaceable(destination, "bundle")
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
