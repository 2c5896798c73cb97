"""The Format interface, and writing a package's files."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from hvexport.package.rendering import render
from hvexport.runtime.backends.base import MODEL, WEIGHTS
from hvexport.runtime.backends.plugins import has_plugin
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Candidate, Manifest


@dataclass
class Writer:
    """Fills the folder of a package that is called `name`."""

    bundle: Bundle
    folder: Path
    name: str
    files: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user must know. The result and the package's README both show them."""

    def path(self, file: str) -> Path:
        self.files.append(file)
        (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
        return self.folder / file

    def write(self, file: str, text: str) -> None:
        self.path(file).write_bytes(text.encode(errors="backslashreplace"))

    def render(self, file: str, template: str, **values: Any) -> None:
        known = {"manifest": self.bundle.manifest, "name": self.name, "notes": self.notes}
        self.write(file, render(template, known | values))

    def copy_files(
        self, candidate: Candidate, folder: str, roles: Collection[str]
    ) -> dict[str, str]:
        """Copies the files that have `roles`, and returns the new name of each by its role.

        The names are ours, so that nothing from the bundle has to be quoted in a build script.
        """
        names = {}
        for file, role in zip(candidate.files, candidate.roles, strict=True):
            if role in roles:
                stem = MODEL if role in (MODEL, WEIGHTS) else role
                names[role] = re.sub(r"[^a-z0-9.]+", "-", stem + PurePosixPath(file).suffix)
                shutil.copyfile(self.bundle.path(file), self.path(f"{folder}/{names[role]}"))
        return names

    def write_labels(self, file: str) -> None:
        if labels := self.bundle.manifest.labels:
            self.write(file, "".join(" ".join(label.splitlines()) + "\n" for label in labels))


class Format(ABC):
    name: str
    description: str
    targets: Collection[str]
    """The targets whose files it takes. A server prefers the first."""
    name_pattern = "[A-Za-z0-9][A-Za-z0-9_-]*"

    def default_name(self, manifest: Manifest) -> str:
        source = re.sub("^(timm|hf):", "", manifest.source.name).replace(".py:", "-")
        return re.sub("[^A-Za-z0-9_-]+", "_", source).strip("_-")[:100] or "model"

    def takes(self, candidate: Candidate) -> bool:
        """A server loads only stock files, since a plugin would change how it must be started."""
        return candidate.target in self.targets and not has_plugin(candidate.roles)

    @abstractmethod
    def write(self, writer: Writer, target: str | None) -> Candidate:
        """Chooses a candidate, writes its package, and returns it."""
