"""Where a dataset keeps the annotations of a folder of images."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from hvexport.data.labels import SPLIT

_LABEL_WORD = re.compile(
    r"(mask|label(map)?|ann(o|ot|otation)?|seg(mentation|map|mask)?|gt|(ground)?truth|trimap)s?"
)
_IMAGE_WORD = re.compile(r"((jpeg)?image|img|rgb|input)s?")
_FILLER = re.compile(r"jpe?g|png|dir|class|ground|fine|semantic")
_MAX_LEVELS = 4


@dataclass(frozen=True)
class Pair:
    """Two folders at the same place in parallel trees, such as `images/val` and `labels/val`."""

    images: Path
    labels: Path
    is_conventional: bool
    """Whether the names alone show this. `faces` and `masks` may be two classes instead."""


def absolute(path: Path) -> Path:
    """Links are kept, since a linked `images` folder has its labels beside the link."""
    return Path(os.path.normpath(path.absolute()))


def by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    groups: dict[Path, list[Path]] = {}
    for file in files:
        groups.setdefault(file.parent, []).append(file)
    return {absolute(folder): group for folder, group in groups.items()}


def entries(folder: Path, folders: bool = False) -> list[Path]:
    """The visible files, or subfolders, of a folder that need not exist or be readable."""
    try:
        with os.scandir(folder) as found:
            names = [entry.name for entry in found if entry.is_dir() == folders]
    except (OSError, ValueError):
        return []
    return [folder / name for name in sorted(names) if not name.startswith(".")]


def _words(name: str) -> list[str]:
    # Cityscapes has `leftImg8bit`, and CamVid has `valannot`.
    name = re.sub(r"annot$", "_annot", name.replace("leftImg8bit", "images"))
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name)]


def _names_labels(name: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, _words(name)))


def _other_words(name: str) -> list[str]:
    patterns = (_LABEL_WORD, _IMAGE_WORD, _FILLER)
    return [word for word in _words(name) if not any(p.fullmatch(word) for p in patterns)]


def _is_conventional(images: str, labels: str) -> bool:
    """As `images` and `masks` are, `train_images` and `train_masks`, or `val` and `val_labels`."""
    named = any(map(_IMAGE_WORD.fullmatch, _words(images))) or SPLIT.search(images)
    return bool(named) and _other_words(images) == _other_words(labels)


class Layout:
    """Pairs folders. It lists each parent once, since there may be thousands of class folders."""

    def __init__(self) -> None:
        self._subfolders: dict[Path, dict[bool, list[Path]]] = {}

    def label_folders(self, images: Path) -> list[Pair]:
        """The folders that may annotate this one, with the conventional and the nearest first."""
        pairs = [
            Pair(images, mirror, is_conventional)
            for mirror, is_conventional in self._mirrors(images, of_labels=False)
        ]
        pairs += [Pair(images, inner, False) for inner in self._inside(images, labels=True)]
        return sorted(pairs, key=lambda pair: not pair.is_conventional)

    def image_folders(self, labels: Path) -> list[Pair]:
        """The folders that this one may annotate."""
        pairs = [
            Pair(mirror, labels, is_conventional)
            for mirror, is_conventional in self._mirrors(labels, of_labels=True)
        ]
        return pairs + [Pair(labels.parent, labels, False)] * _names_labels(labels.name)

    def _mirrors(self, folder: Path, of_labels: bool) -> Iterator[tuple[Path, bool]]:
        for level in [folder, *folder.parents][:_MAX_LEVELS]:
            if _names_labels(level.name) == of_labels:
                for sibling in self._inside(level.parent, labels=not of_labels):
                    images, labels = (sibling, level) if of_labels else (level, sibling)
                    is_conventional = _is_conventional(images.name, labels.name)
                    # Higher up, a folder such as `road_masks` is likely another dataset.
                    if is_conventional or level == folder or not _other_words(labels.name):
                        mirror = sibling / folder.relative_to(level)
                        if os.path.isdir(mirror):  # noqa: PTH112  (never raises)
                            yield mirror, is_conventional

    def _inside(self, folder: Path, labels: bool) -> list[Path]:
        if folder not in self._subfolders:
            self._subfolders[folder] = {False: [], True: []}
            for entry in entries(folder, folders=True):
                self._subfolders[folder][_names_labels(entry.name)].append(entry)
        return self._subfolders[folder][labels]
