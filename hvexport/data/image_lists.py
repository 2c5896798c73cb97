"""Text files that list images: `PATH LABEL` lines, or a table whose header names its columns."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.data.labels import read_lines
from hvexport.runtime.errors import InputError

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
_MAX_LINE = 4096
_PATH_COLUMN = re.compile(r"(image|img|file|photo)?_?(path|name|file|filename)?s?")
_LABEL_COLUMN = re.compile(r"(label|class|category|target|y|gt)(e?s|_?(id|idx|index|name))?")
_MASK_COLUMN = re.compile("mask|label|seg|annotation")
_OTHER_COLUMN = re.compile(
    r"|unnamed_+\d+|index|level_0|(\w+_)?(k?fold|split)(_\w+)?|id|(image|img|patient)_?id"
    r"|(sub)?set|is_(val|valid|train|test)|width|height"
)

Line = tuple[int, str]
Entry = tuple[int, str, str]  # line number, path, label


@dataclass(frozen=True)
class ImageList:
    images: list[Path]
    labels: list[str] | None
    columns: Sequence[str] = ()
    """The classes, if each has a 0/1 column. A label is then one of them, or else all the flags."""
    ambiguity: str | None = None
    """Why the labels do not give one class for each image."""
    masks: list[Path] | None = None


class _LineError(Exception):
    def __init__(self, number: int, message: str) -> None:
        super().__init__(f"line {number}: {message}")


def read_image_list(path: Path) -> ImageList:
    """The images that a list names, relative to its own folder, and their labels if it has any."""
    lines = [(n, text.rstrip(" ")) for n, text in enumerate(read_lines(path), 1)]
    lines = [line for line in lines if line[1].strip(' \t,;"')]
    names_image = (re.search(_SUFFIX, text, re.I) and text[0] != "#" for _, text in lines)
    start = next((index for index, found in enumerate(names_image) if found), None)
    if start is None:
        raise InputError(f"{path} names no images: write `PATH LABEL` on each line")
    rows = [line for line in lines[start:] if not line[1].startswith("#")]
    try:
        for number, text in rows:
            if len(text) > _MAX_LINE * 16:
                raise _LineError(number, "it is too long: write `PATH LABEL` on each line")
        # A row of units may come between the header and the data.
        named = [line for line in lines[:start] if _has_label_column(line[1])]
        table = _read_table((named or lines[:start])[-1], rows) if start else None
        entries, columns = table or (list(map(_read_row, rows)), ())
        images = [_image(path.parent, entry) for entry in entries]
        if all(label.lower().endswith(IMAGE_SUFFIXES) for *_, label in entries):
            masks = [_image(path.parent, (n, label, "")) for n, _, label in entries]
            return ImageList(images, None, masks=masks)
    except _LineError as error:
        raise InputError(f"{path}, {error}") from error
    labels, ambiguity = [label for *_, label in entries], None
    if odd := [number for number, _, label in entries if bool(label) != bool(labels[0])]:
        ambiguity = f"{path}, line {odd[0]}: give a label on every line, or on none"
        if not table:  # only a table's empty cell can mean an image of no class
            raise InputError(ambiguity)
    elif columns and not set(labels) <= set(columns):
        ambiguity = (
            f"in {path}, any of the columns {', '.join(columns[:5])} could be the label: name one "
            "`label`, or give --task multilabel"
        )
    return ImageList(images, labels if any(labels) else None, columns, ambiguity)


def _has_label_column(text: str) -> bool:
    return any(
        _LABEL_COLUMN.fullmatch(cell.strip(' "')) for cell in re.split("[,;|\t]", text.lower())
    )


def _image(folder: Path, entry: Entry) -> Path:
    number, name, _ = entry
    image = folder / name.replace("\\", "/")
    if not image.is_file():
        raise _LineError(
            number,
            f"there is no {image}. A path is relative to the list's folder, and comes first "
            "on its line unless a header names the columns",
        )
    return image


def _read_row(line: Line) -> Entry:
    number, text = line
    if len(text) > _MAX_LINE or not (row := _ROW.fullmatch(text.rstrip())):
        raise _LineError(number, "write `PATH LABEL`, with an image's path first")
    separator = row["separator"] or " "
    labels = _cells(row["label"] or "", "\t" if separator.isspace() else separator)
    if any(labels[1:]):
        raise _LineError(
            number, "any of its columns could be the label: add a header such as `path,label,fold`"
        )
    return number, _cells(row["path"], "\0")[0], "".join(labels)


def _read_table(header: Line, rows: list[Line]) -> tuple[list[Entry], Sequence[str]] | None:
    """The entries and any class columns, or None if `header` is only a title."""
    text = header[1].removeprefix("#").lstrip(" ")
    separator = next((mark for mark in "\t;|," if mark in text), " ")
    names = _cells(text, separator)
    keys = [re.sub(r"\W", "_", name.lower()) for name in names]
    if len(names) == 2 and _ROW.fullmatch(rows[0][1]) and not _OTHER_COLUMN.fullmatch(keys[0]):
        first = _cells(rows[0][1], separator)
        if not (len(first) == 2 and first[1].lower().endswith(IMAGE_SUFFIXES)):
            # `PATH LABEL` lines need no quotes, whatever their paths and labels hold.
            kept = not keys[1] or not _OTHER_COLUMN.fullmatch(keys[1]) or keys[1] == "id"
            return [(n, path, label * kept) for n, path, label in map(_read_row, rows)], ()
    table = [_cells(row, separator) for _, row in rows]
    titled = separator == " " and not any(map(_LABEL_COLUMN.fullmatch, keys))
    if titled or sum(map(bool, names)) < 1 or len(table[0]) != len(names):
        return None
    for (number, _), cells in zip(rows, table, strict=True):
        if len(cells) != len(names):
            raise _LineError(number, f"it has {len(cells)} columns, the header has {len(names)}")
    files = [i for i, cell in enumerate(table[0]) if cell.lower().endswith(IMAGE_SUFFIXES)]
    paths = files if len(files) == 1 else [i for i in files if _PATH_COLUMN.fullmatch(keys[i])]
    if not paths:
        raise _LineError(header[0], "name the image column `path`")
    # Prefer the column with the longest paths: another may hold only the file names.
    path = max(paths, key=lambda index: len(table[0][index]))
    columns = {i: [cells[i] for cells in table] for i in range(len(names)) if i not in files}
    labels, one_hot = _labels(header[0], names, keys, columns)
    masks = [i for i in files if i != path and _MASK_COLUMN.search(keys[i])]
    if not labels and len(masks) == 1:
        labels = [cells[masks[0]] for cells in table]
    found = zip(rows, table, labels or [""] * len(rows), strict=True)
    return [(number, cells[path], label) for (number, _), cells, label in found], one_hot


def _labels(
    number: int, names: list[str], keys: list[str], columns: dict[int, list[str]]
) -> tuple[list[str] | None, Sequence[str]]:
    """The labels, and the names of the classes if each has a 0/1 column."""
    named = [i for i in columns if keys[i] == "label"]
    named = named or [i for i in columns if _LABEL_COLUMN.fullmatch(keys[i])]
    others = named or [i for i in columns if not _OTHER_COLUMN.fullmatch(keys[i])]
    if not others:
        if any(any(values) for i, values in columns.items() if i and not keys[i]):
            raise _LineError(number, "a column has no name: name the label column `label`")
        return None, ()
    rows = list(zip(*(columns[index] for index in others), strict=True))
    flags = [[cell.lower() in ("1", "1.0", "true") for cell in row] for row in rows]
    binary = {cell.lower() for row in rows for cell in row} <= {
        *("0", "1", "0.0", "1.0", "true", "false")
    }
    if len(others) > 1 and not named and binary:
        classes = [names[index] for index in others]
        if all(sum(row) == 1 for row in flags):
            return [classes[row.index(True)] for row in flags], classes
        return [" ".join(str(int(flag)) for flag in row) for row in flags], classes
    # Columns such as `class_id` and `class_name` may say the same thing twice.
    if len(others) == 1 or (named and {len(set(columns[i])) for i in named} == {len(set(rows))}):
        return columns[others[0]], ()
    listed = ", ".join(names[index] for index in others[:5])
    raise _LineError(number, f"any of the columns {listed} could be the label: name one `label`")


def _cells(text: str, separator: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
