"""`package`: from a bundle to a folder that is deployed without Python."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.package.base import Format, Writer
from hvexport.package.choice import only_usable
from hvexport.package.cpp import CppProject
from hvexport.package.destination import stage_package
from hvexport.package.ovms import OvmsRepository
from hvexport.package.triton import TritonRepository
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.errors import InputError
from hvexport.runtime.text import Part, Printable

FORMATS: dict[str, Format] = {
    own.name: own for own in (CppProject(), TritonRepository(), OvmsRepository())
}


@dataclass(frozen=True)
class Package(Printable):
    """The folder that was written. It also serves as the folder's path."""

    path: Path
    format: str
    name: str
    candidate: str
    files: Sequence[str]
    notes: Sequence[str]

    def __fspath__(self) -> str:
        return str(self.path)

    def parts(self) -> list[Part]:
        kind = FORMATS[self.format].description
        readme = self.path / "README.md"
        return [*self.notes, f"Wrote {self.candidate} as {kind}. Next, follow {readme}."]


def package(
    bundle: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    format: str = "cpp",
    *,
    target: str | None = None,
    candidate: str | None = None,
    name: str | None = None,
    trust: bool = False,
) -> Package:
    """Writes one candidate of `bundle` as a CMake project, or a Triton or OVMS model repository.

    `format` is cpp, triton or ovms. `target`, `candidate` and `trust` are as for `load`. `name` is
    the C++ namespace, or the model's name in the server. An existing `output` is replaced only if
    it is an earlier package, and files that were added to it are kept.
    """
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
    kind, opened = FORMATS[format], Bundle(bundle, trust)
    name = kind.default_name(opened.manifest) if name is None else name
    if not re.fullmatch(kind.name_pattern, name):
        raise InputError(f"--name must match {kind.name_pattern} for {format}, not {name!r}")
    stem = opened.folder.resolve().name.removesuffix(".bundle")
    path = Path(f"{stem}-{format}" if output is None else output)
    passed_over = only_usable(opened, kind, target, candidate)
    with stage_package(path) as folder:
        writer = Writer(opened, folder, name)
        chosen = kind.write(writer, target)
        files = sorted(writer.files)
    notes = [note for own, note in passed_over.items() if own == chosen.target]
    return Package(path, format, name, chosen.key, files, notes + writer.notes)
