"""Class names, `path label` lists, and the class index that each photo's label means."""

import csv
import json
import pkgutil
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2"),
)
_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
# A path ends at its extension, so it may hold spaces and commas without quotes.
_ROW = re.compile(
    rf"""[\s,;]*(?P<path>"(?:[^"]|"")+?(?:{_SUFFIX})\s*"|.+?(?:{_SUFFIX}))"""
    r"(?:\s*(?P<separator>[,;|\s])\s*(?P<label>.*))?",
    re.IGNORECASE,
)
_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
_MAX_LINE = 4096


def _read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def read_class_names(given: str | Path) -> tuple[str, ...]:
    """From `cat,dog`, a file with one name a line, or JSON: a list, or a map of index and name."""
    path = Path(given)
    if isinstance(given, str) and "," in given and path.suffix not in (".txt", ".json"):
        names = given.split(",")
    elif path.suffix.lower() == ".json":
        names = _json_names(json.loads("\n".join(_read_lines(path))))
    else:
        names = "\n".join(_read_lines(path)).strip().splitlines()
    if not names or not all(name.strip() for name in names):
        raise InputError(f"{given} has an empty class name: give one for each class, in order")
    return tuple(name.strip() for name in names)


def _json_names(data: object) -> list[str]:
    if isinstance(data, dict) and all(isinstance(index, int) for index in data.values()):
        data = {index: name for name, index in data.items()}
    if isinstance(data, dict):
        by_index = {str(index): name for index, name in data.items()}
        data = [by_index.get(str(index)) for index in range(len(data))]
    if not isinstance(data, list) or not all(isinstance(name, str) for name in data):
        raise ValueError("it must hold a list of names, or a map between names and 0, 1, 2...")
    return data


def read_photo_list(path: Path) -> tuple[list[Path], list[str] | None]:
    """The photos that a list names, relative to its own folder, and their labels if it has any."""
    photos: list[Path] = []
    labels: list[str] = []
    for number, line in enumerate(_read_lines(path), 1):
        where, line = f"{path}, line {number}", line.rstrip()
        if not line.strip(' \t,;"') or line.startswith("#"):
            continue
        if len(line) > _MAX_LINE or not (row := _ROW.fullmatch(line)):
            if photos or re.search(_SUFFIX, line, re.IGNORECASE):
                raise InputError(f"{where}: write `PATH LABEL`, with an image's path first")
            continue  # a title or a header
        name = _cell(row["path"], "\0").replace("\\", "/")
        photo = path.parent / name
        if not photo.is_file():
            raise InputError(
                f"{where}: there is no {photo}. The path comes first on a line, and starts at "
                "the list's folder"
            )
        photos.append(photo)
        separator = row["separator"] or " "
        labels.append(_cell(row["label"] or "", "\t" if separator.isspace() else separator))
        if bool(labels[-1]) != bool(labels[0]):
            raise InputError(f"{where}: give a label on every line, or on none")
    if not photos:
        raise InputError(f"{path} names no images: write `PATH LABEL` on each line")
    return photos, labels if labels[0] else None


def _cell(text: str, separator: str) -> str:
    return next(iter(next(csv.reader([text], delimiter=separator))), "").strip()


def imagenet_ids() -> list[str]:
    """The WordNet ids of ImageNet-1k, in the order of its class indices."""
    return (pkgutil.get_data(__package__, "imagenet_ids.txt") or b"").decode().split()


def class_indices(
    labels: Sequence[str], classes: int, names: Sequence[str] | None, strict: bool
) -> np.ndarray | None:
    """Each label's index among a model's `classes` outputs, by the first reading that fits all.

    1. One of the model's class `names`.
    2. A WordNet id, for a model of 1000 classes.
    3. The index itself.
    4. Alphabetical order, if there are as many labels as classes and none is a known name.

    If none fits, labels that were given as such (`strict`) are an error. Folders may be no classes
    at all, so they are an error only when some of them are.
    """
    distinct = sorted(set(labels))
    by_name: dict[str, int | None] = {}
    for index, name in enumerate(names or ()):
        # ImageNet has two classes called crane: such a name means neither.
        by_name[_spelling(name)] = None if _spelling(name) in by_name else index
    by_id = {id_: index for index, id_ in enumerate(imagenet_ids())} if classes == 1000 else {}
    named = {label: by_name.get(_spelling(label)) for label in distinct}
    readings = [
        named,
        {label: by_id.get(label[:9]) if _WORDNET_ID.match(label) else None for label in distinct},
        {label: _index(label, classes) for label in distinct},
    ]
    # Numbers from 1 up may have been sorted as numbers or as text: "10" comes before "2" in text.
    two_orders = all(map(str.isdecimal, distinct)) and distinct != sorted(distinct, key=int)
    if len(distinct) == classes and not two_orders and set(named.values()) == {None}:
        readings.append({label: index for index, label in enumerate(distinct)})
    for reading in readings:
        if None not in reading.values():
            if two_orders and not strict and reading is not named and len(distinct) == classes:
                log.warning(
                    "Folder names are taken as class indices. If training sorted them as text "
                    "(0, 1, 10, 2...), as ImageFolder does, give that order with --labels"
                )
            return np.array([reading[label] for label in labels], np.int64)
    closest = min(readings, key=lambda reading: list(reading.values()).count(None))
    unknown = [label for label, index in closest.items() if index is None]
    problem = (
        f"{', '.join(map(repr, unknown[:5]))}{' and more' * (len(unknown) > 5)}: not among the "
        f"model's {classes} classes"
    )
    if strict or len(unknown) < len(distinct):
        raise InputError(f"{problem}. Label by index from 0, or give class names with --labels")
    log.warning("No top-1, since the folders are %s. Give class names with --labels", problem)
    return None


def _index(label: str, classes: int) -> int | None:
    """Spreadsheets and `numpy.savetxt` write 3 as 3.0 or 3.000e+00."""
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+\d+)?", label):
        return None
    number = float(label)
    return int(number) if number < classes and number.is_integer() else None


def _spelling(name: str) -> str:
    """macOS decomposes accents in folder names, and people swap case, spaces and underscores."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")
