"""Labels that give each sample any number of classes."""

import re
from collections.abc import Sequence

import numpy as np

from hvexport.data.categories import match_names
from hvexport.data.labels import class_indices, normalise_name
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Array


def label_sets(
    labels: Sequence[str],
    all_labels: Sequence[str],
    columns: Sequence[str],
    classes: int,
    names: Sequence[str] | None,
) -> Array:
    """A boolean matrix of `labels` by classes. `all_labels` are those of the whole set.

    A label is a 0/1 flag for each class or each of `columns`, or else a list of names or indices.
    """
    if columns:
        members = _column_members(all_labels, columns, classes, names)
    else:
        parts = _split(all_labels, names)
        if all(len(row) == classes and set(row) <= {"0", "1"} for row in parts.values()):
            members = {label: _set_flags(row) for label, row in parts.items()}
        else:
            distinct = sorted({part for row in parts.values() for part in row})
            indices = class_indices(distinct, classes, names, strict=True)
            index = dict(zip(distinct, np.asarray(indices).tolist(), strict=True))
            members = {label: [index[part] for part in row] for label, row in parts.items()}
            _check_no_repeats(members, classes)
    matrix = np.zeros((len(labels), classes), bool)
    for row, label in zip(matrix, labels, strict=True):
        row[members.get(label, [])] = True
    return matrix


def _set_flags(flags: Sequence[str]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag == "1"]


def _check_no_repeats(members: dict[str, list[int]], classes: int) -> None:
    for label, row in members.items():
        if len(row) > 2 and set(row) <= {0, 1}:
            raise InputError(
                f"the label {label[:40]!r} has {len(row)} flags, but the model has {classes} "
                "classes: give a flag for each class, or the names of the image's classes"
            )


def _column_members(
    labels: Sequence[str], columns: Sequence[str], classes: int, names: Sequence[str] | None
) -> dict[str, list[int]]:
    indices = match_names(dict(enumerate(columns)), names, "the table")
    if indices is None and len(columns) != classes:
        raise InputError(
            f"the table has {len(columns)} class columns ({', '.join(columns[:3])}...), but the "
            f"model has {classes} classes: give its class names with --labels"
        )
    indices = indices or {index: index for index in range(classes)}
    rows = {
        label: [columns.index(label)] if label in columns else _set_flags(label.split())
        for label in labels
    }
    return {label: [indices[i] for i in row if i in indices] for label, row in rows.items()}


def _split(labels: Sequence[str], names: Sequence[str] | None) -> dict[str, list[str]]:
    """Splits at the first of `|`, `;`, `,` and spaces that the set uses outside a class name."""
    known = {normalise_name(name) for name in names or ()}
    lists = [label for label in labels if normalise_name(label) not in known]
    # In `['traffic light']`, as pandas writes a list, a space separates nothing.
    text = "".join(lists) + "," * any(re.match(r"\[['\"][^'\"]*['\"]\]", label) for label in lists)
    separator = next((mark for mark in "|;," if mark in text), None)
    split = {label: [label] for label in labels}
    for label in lists:
        inner = label[1:-1] if label[:1] + label[-1:] in ("[]", "()", "{}") else label
        split[label] = list(filter(None, (part.strip(" '\"") for part in inner.split(separator))))
    return split
