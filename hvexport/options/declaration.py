"""Each option is declared once, as a field. Its flag, keyword and recipe key derive from that."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_type_hints

from hvexport.runtime.errors import InputError
from hvexport.runtime.records import from_json


@dataclass(frozen=True)
class Kind:
    """An option's type on the command line and in a recipe. Error messages use `in_words`."""

    flag_type: Any
    recipe_type: Any = None
    """None for an option that a recipe cannot have."""
    in_words: str = ""


SWITCH = Kind(bool, bool, "true or false")
TEXT = Kind(str, str, "text in quotes")
PATH = Kind(Path, str, "a path in quotes")
WHOLE_NUMBER = Kind(int, int, "a whole number")
NUMBER = Kind(float, float, "a number")
NAMES = Kind(list[str], str | list[str], "a list of names in quotes")
API_ONLY = Kind(None)


class Option[Given, Value]:
    """A dataclass field that accepts a `Given` and stores the `Value` that `parse` returns.

    `parse` raises `ValueError` or `TypeError` for a bad value, and must also accept its own
    results. A `group` is a dataclass that has a flag for each field, and is a table in a recipe.
    """

    def __init__(
        self,
        default: Given,
        kind: Kind,
        text: str,
        metavar: str | None = None,
        *,
        parse: Callable[[Any], Any] | None = None,
        flag: str | None = None,
        recipe_key: str | None = None,
        choices: Callable[[], Iterable[str]] | None = None,
        group: Any = None,
    ) -> None:
        self.default, self.kind, self.text, self.metavar = default, kind, text, metavar
        self.choices, self.group = choices, group
        self._parse, self._flag, self._recipe_key = parse, flag, recipe_key

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.flag = self._flag or f"--{name.replace('_', '-')}"
        self.recipe_key = self._recipe_key or name

    def __get__(self, instance: Any, owner: type) -> Value:
        value: Value = self.default if instance is None else vars(instance)[self.name]  # type: ignore[assignment]
        return value

    def __set__(self, instance: Any, given: Given) -> None:
        value: Any = given
        if self.group and isinstance(given, Mapping):
            value = group_from(self.group, given, self.name)
        elif self._parse and given is not None:
            try:
                value = self._parse(given)
            except (TypeError, ValueError) as error:
                raise InputError(f"cannot use {given!r} for {self.name}: {error}") from error
        vars(instance)[self.name] = value


def declared(options: Any) -> dict[str, Option[Any, Any]]:
    """The options of a class, by keyword."""
    return {item.name: inspect.getattr_static(options, item.name) for item in fields(options)}


def given_types(options: Any) -> dict[str, Any]:
    return {name: get_args(hint)[0] for name, hint in get_type_hints(options).items()}


def options_from[Group](options: type[Group], keywords: Mapping[str, Any]) -> Group:
    for name in keywords:
        if name not in declared(options):
            raise InputError(f"there is no option {name}: {suggestion(name, declared(options))}")
    return options(**keywords)


def group_from[Group](group: type[Group], values: Mapping[str, Any], name: str) -> Group:
    """A group such as the budget, from a table of some of its fields."""
    hints, checked = get_type_hints(group), {}
    words = {item.name: item.metadata.get("expects", "a number") for item in fields(group)}  # type: ignore[arg-type]
    for key, value in values.items():
        if key not in hints:
            raise InputError(f"there is no key {key!r} in [{name}]: {suggestion(key, hints)}")
        checked[key] = checked_value(key, value, hints[key], words[key])
    return group(**checked)


def checked_value(key: str, value: Any, kind: Any, in_words: str) -> Any:
    try:
        return from_json(kind, value, key)
    except InputError as error:
        raise InputError(f"{key} takes {in_words}, not {value!r:.60}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    close = get_close_matches(name, list(known), n=1)
    return f"did you mean {close[0]}?" if close else f"there are {', '.join(known)}"


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(f"it must be {' or '.join(choices)}")
        return str(value)

    return parse
