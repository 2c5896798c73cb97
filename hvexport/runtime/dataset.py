"""Photos or tensors as a set of model inputs, read one at a time so that memory stays flat."""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, overload

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.images import Preprocessing
from hvexport.runtime.labels import IMAGE_SUFFIXES, class_indices, read_photo_list
from hvexport.runtime.tensors import TENSOR_SUFFIXES, Feeds, InputSpec, Spool, tensor_file_rows

SampleSource: TypeAlias = "str | Path | Samples | Iterable[Any]"


class Item(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def label(self) -> str | None: ...

    def load(self) -> Feeds: ...


@dataclass(frozen=True)
class PhotoFile:
    path: Path
    label: str | None
    spec: InputSpec
    preprocessing: Preprocessing

    @property
    def name(self) -> str:
        return str(self.path)

    def load(self) -> Feeds:
        return {self.spec.name: self.spec.from_photo(self.path, self.preprocessing)}


@dataclass(frozen=True)
class Samples(Sequence[Feeds]):
    """`samples[i]` reads one sample, as feeds with a batch of 1. Slicing reads nothing."""

    items: tuple[Item, ...]
    labels_are_folders: bool = False

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...

    @overload
    def __getitem__(self, index: slice) -> "Samples": ...

    def __getitem__(self, index: int | slice) -> "Feeds | Samples":
        if isinstance(index, slice):
            return replace(self, items=self.items[index])
        return self.items[index].load()

    def __iter__(self) -> Iterator[Feeds]:
        return (item.load() for item in self.items)

    def batches(self, size: int) -> Iterator[tuple[Feeds, int]]:
        """Feeds of exactly `size` samples, and how many are real: the last one is repeated."""
        for start in range(0, len(self), size):
            group = list(self[start : start + size])
            full = group + group[-1:] * (size - len(group))
            yield (
                {name: np.concatenate([one[name] for one in full]) for name in full[0]},
                len(group),
            )

    def shuffled(self, seed: int = 0) -> "Samples":
        """In a seeded order, so that a slice draws on every class."""
        return replace(self, items=tuple(random.Random(seed).sample(self.items, len(self))))

    def without(self, other: "Samples") -> "Samples":
        """Those samples whose content is not in `other`, under whatever name."""
        files_only = all(isinstance(item, PhotoFile) for item in self.items + other.items)
        taken = {_digest(item, files_only) for item in other.items}
        kept = (item for item in self.items if _digest(item, files_only) not in taken)
        return replace(self, items=tuple(kept))

    def class_indices(self, classes: int, names: Sequence[str] | None = None) -> np.ndarray | None:
        """Each sample's true class for a model with `classes` outputs, or None without labels.

        Ask the whole set before slicing it: alphabetical order needs every class.
        """
        labels = [item.label for item in self.items if item.label is not None]
        if not labels:
            return None
        indices = class_indices(labels, classes, names, strict=not self.labels_are_folders)
        if indices is not None and len(labels) < len(self):
            stray = next(item for item in self.items if item.label is None)
            raise InputError(f"{stray.name} has no label but others do: put it in a class folder")
        return indices


def _digest(item: Item, by_file: bool) -> bytes:
    if by_file and isinstance(item, PhotoFile):
        try:
            return hashlib.sha256(item.path.read_bytes()).digest()
        except OSError as error:
            raise InputError(f"cannot read the image {item.path}: {error.strerror}") from error
    return hashlib.sha256(b"".join(array.tobytes() for array in item.load().values())).digest()


def open_samples(
    source: SampleSource, inputs: Sequence[InputSpec], preprocessing: Preprocessing | None
) -> Samples:
    """Samples for a model with these `inputs`.

    `source` is a folder, a photo, a `path label` list, a .npy or .npz file, an array, or an
    iterable of photos, arrays, feeds or `(input, label)` pairs, alone or in batches.
    """
    if isinstance(source, Samples):
        return source
    if not isinstance(source, str | os.PathLike):
        spool = Spool(inputs, preprocessing)
        for entry in [source] if hasattr(source, "shape") or isinstance(source, dict) else source:
            spool.add(entry)
        if not spool.rows:
            raise InputError("the iterable gave no samples (a generator can be read only once)")
        return Samples(tuple(spool.rows))
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if path.is_dir():
        files = find_files(path, IMAGE_SUFFIXES) or find_files(path, TENSOR_SUFFIXES)
        if not files:
            raise InputError(f"{path} holds no images (JPEG, PNG...) and no .npy or .npz tensors")
        labels = _folder_labels([file.relative_to(path).parts[:-1] for file in files])
    elif path.suffix.lower() in IMAGE_SUFFIXES + TENSOR_SUFFIXES:
        files, labels = [path], [None]
    else:
        files, listed = read_photo_list(path)
        labels = [*listed] if listed else [None] * len(files)
    items: list[Item] = []
    for file, label in zip(files, labels, strict=True):
        if file.suffix.lower() in TENSOR_SUFFIXES:
            items += tensor_file_rows(file, inputs, label)
        elif preprocessing is None or len(inputs) != 1:
            raise InputError(f"{path}: this model's input is not one photo; give .npz tensors")
        else:
            items.append(PhotoFile(file, label, inputs[0], preprocessing))
    return Samples(tuple(items), labels_are_folders=path.is_dir())


def find_files(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Matching files at any depth, in order; linked folders are followed, hidden ones are not."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX", "@eaDir")))
        found += [
            Path(parent, name)
            for name in sorted(names)
            if name.lower().endswith(suffixes) and not name.startswith(".")
        ]
    return found


def _folder_labels(folders: list[tuple[str, ...]]) -> list[str | None]:
    """The first level of folders at which the files part ways."""
    depth = max(map(len, folders))
    forks = (level for level in range(depth) if len({f[: level + 1] for f in folders}) > 1)
    level = next(forks, max(depth - 1, 0))
    return [parts[level] if level < len(parts) else None for parts in folders]
