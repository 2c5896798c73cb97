"""Class names, and the class index that each image's label means."""

import json
import pkgutil
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log

_WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|val(id|idation)?|test(ing)?|dev|eval(uation)?|calib(ration)?|holdout"
    r"|fold|split)(set)?(?![a-z])",
    re.IGNORECASE,
)


def read_lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error


def is_name_list(given: str | Path) -> bool:
    """Whether `given` is a list of names, such as `cat,dog`, and not a file's path."""
    files = (".txt", ".json", ".csv", ".names")
    return isinstance(given, str) and "," in given and not given.lower().endswith(files)


def read_class_names(given: str | Path) -> tuple[str, ...]:
    """Reads `cat,dog`, a file with one name per line, or a JSON list or index-name mapping."""
    path = Path(given)
    if is_name_list(given):
        names = str(given).split(",")
    elif path.suffix.lower() == ".json":
        names = _json_names(json.loads("\n".join(read_lines(path))))
    else:
        names = "\n".join(read_lines(path)).strip().splitlines()
    if not names or not all(name.strip() for name in names):
        raise InputError(f"{given} has an empty class name: give one for each class, in order")
    return tuple(name.strip() for name in names)


def _json_names(data: object) -> list[str]:
    if isinstance(data, dict) and "id2label" in data:  # a Hugging Face configuration
        data = data["id2label"]
    if isinstance(data, dict) and all(isinstance(index, int) for index in data.values()):
        data = {index: name for name, index in data.items()}
    if isinstance(data, dict):
        by_index = {str(index): name for index, name in data.items()}
        data = [by_index.get(str(index)) for index in range(len(data))]
    if isinstance(data, list) and all(map(_is_id_and_name, data)):
        data = [name for _, name in data]
    if not isinstance(data, list) or not all(isinstance(name, str) for name in data):
        raise ValueError("it must hold a list of names, or a map between names and 0, 1, 2...")
    return data


def _is_id_and_name(entry: object) -> bool:
    """As in `imagenet_class_index.json`: `["n01440764", "tench"]`."""
    return isinstance(entry, list) and len(entry) == 2 and bool(_WORDNET_ID.match(str(entry[0])))


def folder_labels(
    folders: Sequence[tuple[str, ...]], names: Sequence[str] | None
) -> tuple[list[str | None], str | None]:
    """Each file's label, taken from its parent folders, and why the labels are ambiguous if so.

    The labels are the folder level whose names match the model's classes. Failing that, they are
    the first level with more than one name, skipping any level of splits such as `train` and `val`.
    """
    depth = max(map(len, folders))
    levels = [[parts[n] if n < len(parts) else None for parts in folders] for n in range(depth)]
    known = {normalise_name(name) for name in names or ()}
    for level in levels:
        if all(name is not None and normalise_name(name) in known for name in set(level)):
            return level, None
    levels = [level for level in levels if not all(map(SPLIT.search, filter(None, set(level))))]
    branching = [level for level in levels if len(set(level)) > 1]
    if not branching:
        return levels[-1] if levels else [None] * len(folders), None
    outer = branching[0]
    for inner in branching[1:]:
        pairs = {pair for pair in zip(outer, inner, strict=True) if pair[1] is not None}
        parents = Counter(name for _, name in pairs)
        if sum(count > 1 for count in parents.values()) > 1:
            first, second = (", ".join(sorted(filter(None, set(n)))[:3]) for n in (outer, inner))
            return outer, (
                f"the classes could be the folders {first} or, inside them, {second}: give the "
                "class names with --labels, or name one of the outer folders"
            )
    return outer, None


def imagenet_ids() -> list[str]:
    """The WordNet ids of ImageNet-1k, in the order of its class indices."""
    return (pkgutil.get_data(__package__, "imagenet_ids.txt") or b"").decode().split()


def class_indices(
    labels: Sequence[str],
    classes: int,
    names: Sequence[str] | None,
    strict: bool,
    columns: Sequence[str] = (),
) -> np.ndarray | None:
    """Each label's index among a model's `classes` outputs, by the first rule that fits them all.

    1. One of the model's class `names`.
    2. A WordNet id, for a model of 1000 classes.
    3. The index itself.
    4. Alphabetical order, if there are as many labels as classes and none is a known name.

    If no rule fits, explicit labels (`strict`) are an error. Folder names need not be classes at
    all, so they are an error only if some match and others do not. `columns` are the column names
    of a one-hot table.
    """
    distinct = sorted({*labels, *columns})
    by_name: dict[str, int | None] = {}
    for index, name in enumerate(names or ()):
        # ImageNet has two classes called crane: a duplicate name maps to neither.
        by_name[normalise_name(name)] = None if normalise_name(name) in by_name else index
    by_id = {id_: index for index, id_ in enumerate(imagenet_ids())} if classes == 1000 else {}
    named = {label: by_name.get(normalise_name(label)) for label in distinct}
    mappings = [
        named,
        {label: by_id.get(label[:9]) if _WORDNET_ID.match(label) else None for label in distinct},
        {label: _index(label, classes) for label in distinct},
    ]
    # Numbers from 1 up may have been sorted as numbers or as text: "10" comes before "2" in text.
    two_orders = all(map(str.isdecimal, distinct)) and distinct != sorted(distinct, key=int)
    if len(distinct) == classes and not two_orders and set(named.values()) == {None}:
        if columns and list(columns) != distinct and None in mappings[2].values():
            raise InputError(
                f"the model's classes could be in the columns' order ({', '.join(columns[:5])}) or "
                "in alphabetical order: give the class names with --labels"
            )
        mappings.append({label: index for index, label in enumerate(distinct)})
    for mapping in mappings:
        if None not in mapping.values():
            if mapping is mappings[2] and not strict:
                _check_numbered_folders(distinct, classes, bool(names))
            if two_orders and not strict and mapping is not named and len(distinct) == classes:
                log.warning(
                    "Folder names are taken as class indices. If training sorted them as text "
                    "(0, 1, 10, 2...), as ImageFolder does, give that order with --labels"
                )
            return np.array([mapping[label] for label in labels], np.int64)
    closest = min(mappings, key=lambda mapping: list(mapping.values()).count(None))
    unknown = [label for label, index in closest.items() if index is None]
    problem = (
        f"{', '.join(map(repr, unknown[:5]))}{' and more' * (len(unknown) > 5)}: not among the "
        f"model's {classes} classes"
    )
    if strict or len(unknown) < len(distinct):
        raise InputError(f"{problem}. Label by index from 0, or give class names with --labels")
    log.warning(
        "Top-1 is not measured. The folders are %s. Give class names with --labels", problem
    )
    return None


def _check_numbered_folders(folders: Sequence[str], classes: int, has_names: bool) -> None:
    """Rejects numbered folders when some are missing and a number may not be the class index."""
    if len(folders) == classes or classes == 1000:  # ImageNet's indices are the usual ones
        return
    padded = len({len(name) for name in folders}) == 1 and len(folders[0]) >= len(str(classes - 1))
    if min(map(float, folders)) > 0:
        doubt = "they may count from 0 or from 1"
    elif classes > 10 and not padded and not has_names:
        doubt = "training may have sorted them as numbers or as text (0, 1, 10, 2...)"
    else:
        return
    raise InputError(
        f"{len(folders)} numbered folders were found for {classes} classes, and {doubt}: give all "
        "the class names, in the model's order, with --labels"
    )


def _index(label: str, classes: int) -> int | None:
    """Spreadsheets and `numpy.savetxt` write 3 as 3.0 or 3.000e+00."""
    if not re.fullmatch(r"\d+(\.\d*)?([eE]\+\d+)?", label):
        return None
    number = float(label)
    return int(number) if number < classes and number.is_integer() else None


def normalise_name(name: str) -> str:
    """macOS decomposes accents in folder names, and people swap case, spaces and underscores."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ")
