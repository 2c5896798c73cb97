"""Which of the model's classes each category of a dataset is."""

import re
from collections.abc import Mapping, Sequence

from hvexport.data.labels import normalise_name
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tasks.ground_truth import IGNORED

_BACKGROUND = ("background", "bg", "backgroundclass")
_UNUSED = ("na", "noobject", "unlabeled", "unlabelled", "void")
# Pascal VOC and Darknet have their own words for some of COCO's classes.
_SYNONYMS = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "sofa": "couch",
    "tvmonitor": "tv",
    "hairdryer": "hairdrier",
}


def _key(name: str) -> str:
    key = re.sub(r"[\s/-]", "", normalise_name(name))
    return _SYNONYMS.get(key, key)


def is_placeholder(name: str) -> bool:
    """Whether a class of this name is never an object, as `__background__` and `N/A` are."""
    return _key(name) in _BACKGROUND + _UNUSED


def match_names(
    categories: Mapping[int, str], names: Sequence[str] | None, origin: object
) -> dict[int, int] | None:
    """The class of each category that the model names too, or None if there is no such category."""
    keys = [_key(name) for name in names or ()]
    found = {id_: keys.index(_key(name)) for id_, name in categories.items() if _key(name) in keys}
    real = [categories[id_] for id_ in found if not is_placeholder(categories[id_])]
    if not real:
        return None
    if twice := [name for name in real if keys.count(_key(name)) > 1]:
        raise InputError(f"the model has two classes called {twice[0]!r}: rename one with --labels")
    if others := [name for id_, name in categories.items() if id_ not in found]:
        log.warning(
            "%d of the %d categories in %s are not among the model's classes, and are not "
            "measured: %s",
            *(len(others), len(categories), origin),
            ", ".join(others[:5]) + " and more" * (len(others) > 5),
        )
    return found


def _readings(ids: Sequence[int], classes: int) -> list[dict[int, int]]:
    """The different ways to number these categories that give exactly `classes` classes."""
    ordered = sorted(ids)
    readings: list[dict[int, int]] = []
    for indices in (ordered, range(len(ids)), range(1, len(ids) + 1)):
        reading = dict(zip(ordered, indices, strict=True))
        if ids and indices[0] >= 0 and indices[-1] == classes - 1 and reading not in readings:
            readings.append(reading)
    return readings


def match_categories(
    categories: Mapping[int, str], classes: int | None, names: Sequence[str] | None, origin: object
) -> dict[int, int]:
    """The model's class for each category id that has one.

    Categories are matched by name. Failing that, one reading must fit the number of classes: the
    ids as they are, their sorted order, or their sorted order after a background class.
    """
    if found := match_names(categories, names, origin):
        return found
    classes = classes or len(names or ())
    if not classes:
        if sorted(categories) != list(range(len(categories))):
            log.warning(
                "The model's labels are taken to be the category ids in %s. If they are not, give "
                "its class names with --labels",
                origin,
            )
        return {id_: id_ for id_ in categories}
    readings = _readings(list(categories), classes)
    if len(readings) != 1:
        some = ", ".join([*categories.values()][:3]) + "..." * (len(categories) > 3)
        fit = "could be numbered in several ways as" if readings else "do not match"
        raise InputError(
            f"the {len(categories)} categories in {origin} ({some}) {fit} the model's {classes} "
            "classes: give its class names with --labels, spelled as the categories are"
        )
    if names:
        log.warning("No category in %s has a class's name, so they are matched by order", origin)
    return readings[0]


def names_in_order(categories: Mapping[int, str], classes: int) -> list[str] | None:
    """A name for each of `classes` classes, if one reading of the categories fits."""
    readings = _readings(list(categories), classes)
    if len(readings) != 1:
        return None
    named = {0: "background"} | {index: categories[id_] for id_, index in readings[0].items()}
    return [named.get(index, "N/A") for index in range(classes)]


def background_class(indices: Mapping[int, int], names: Sequence[str] | None) -> int:
    """The class of the pixels that no object covers, or `IGNORED` if the model has none."""
    for index, name in enumerate(names or ()):
        if _key(name) in _BACKGROUND:
            return index
    taken = set(indices.values())
    # A scene parser's class 0, such as `wall`, is one of many that the objects do not cover.
    is_real = names and not is_placeholder(names[0]) and len(taken) < len(names) - 1
    return IGNORED if 0 in taken or is_real else 0
