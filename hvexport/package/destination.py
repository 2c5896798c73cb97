"""A package's folder, which is replaced whole and only if hvexport wrote it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hvexport.export.replacement import carry_over_users_files, check_replaceable, move_into_place
from hvexport.export.workspace import ASIDE, workspace
from hvexport.runtime.bundle.folder import file_hash
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import Format
from hvexport.runtime.records import dumps, from_json

RECORD = "hvexport-package.json"
_RECORD_FORMAT = Format("hvexport-package", 1)


@contextmanager
def stage_package(destination: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `destination` if nothing goes wrong."""
    destination = destination.resolve()
    check_replaceable(destination, "package")
    with workspace(destination) as work:
        ours = _our_files(destination)
        (folder := work / "new").mkdir()
        yield folder
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        hashes = {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
        (folder / RECORD).write_text(dumps(_RECORD_FORMAT.header | {"hashes": hashes}))
        carry_over_users_files(destination, folder, ours)
        move_into_place(folder, destination, work / ASIDE)


def _our_files(folder: Path) -> list[str]:
    """The files of an earlier package. People edit these, and an edit must not be lost."""
    if not folder.exists() or not any(folder.iterdir()):
        return []
    if not (folder / RECORD).is_file():
        raise InputError(f"{folder} holds files and is not a package: choose a new or empty folder")
    stored = _RECORD_FORMAT.read(folder / RECORD).get("hashes")
    hashes = from_json(dict[str, str], stored, str(folder / RECORD))
    for path in sorted(folder.rglob("*")):
        expected = hashes.get(path.relative_to(folder).as_posix())
        if expected is not None and path.is_file() and file_hash(path) != expected:
            raise InputError(f"{path} was edited, and would be lost: move it, or choose another -o")
    return [RECORD, *hashes]
