"""Recipes: a model, and how to build and check it, in a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from hvexport.data.labels import is_name_list
from hvexport.options.build import BuildOptions
from hvexport.options.declaration import (
    PATH,
    TEXT,
    WHOLE_NUMBER,
    checked_value,
    declared,
    group_from,
)
from hvexport.options.model import CODE_KIND, LABELS_KIND, ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import RECIPE_VERSION

MAX_BYTES = 1 << 20
# The keys of each set are alternatives: passing one overrides all of them in the recipe.
_ALTERNATIVES = ({"weights", "pretrained", "untrained"}, {"size", "inputs"})


@dataclass(frozen=True)
class Tolerances:
    """How far a build may differ from its baseline, each as a fraction of the baseline's value."""

    output_drift: float | None = None
    """By default twice the budget's `fp32_error`, as both machines may round by that much."""
    error_growth: float = 1.0
    node_growth: float = 0.0
    size_growth: float = 0.01
    latency_loss: float = 0.2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not (value or 0) >= 0:
                raise InputError(f"{name} is a fraction of 0 or more, not {value}")
        if self.latency_loss > 1:
            raise InputError(f"latency_loss is a fraction from 0 to 1, not {self.latency_loss}")


_OPTIONS = {o.recipe_key: o for o in declared(BuildOptions).values() if o.kind.recipe_type}
_TABLES = {key: option.group for key, option in _OPTIONS.items() if option.group}
_TABLES["check"] = Tolerances
KEYS = {key: option.kind for key, option in _OPTIONS.items()}
KEYS |= {"model": TEXT, "version": WHOLE_NUMBER, "check": KEYS["budget"]}


@dataclass(frozen=True)
class Recipe:
    path: Path
    model: str
    options: dict[str, Any]
    """Keywords for `build`."""
    tolerances: Tolerances

    @property
    def baseline_path(self) -> Path:
        return self.path.with_suffix(".baseline.json")


def apply_recipe(
    model: Any, output: Any, given: Mapping[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """`build`'s arguments. If `model` is a recipe, the `given` keywords override its settings.

    A mapping for `args`, `task_args`, `budget` or `engine` replaces only the entries that it holds.
    """
    merged: dict[str, Any] = {}
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".toml":
        recipe = read_recipe(Path(model))
        model, merged = recipe.model, dict(recipe.options)
        output = f"{recipe.path.stem}.bundle" if output is None else output
        for keys in _ALTERNATIVES:
            if any(given.get(key) for key in keys):
                merged = {key: value for key, value in merged.items() if key not in keys}
        if given.get("untrained") or given.get("pretrained"):
            merged.pop("weights_key", None)
    for key, value in given.items():
        if key in _TABLES and isinstance(value, Mapping):
            before = vars(merged[key]) if key in merged else {}
            value = group_from(_TABLES[key], before | dict(value), key)
        elif key in ("args", "task_args") and key in merged:
            value = {**merged[key], **ModelOptions(args=value).args}
        merged["targets" if key == "target" else key] = value
    return model, output, merged


def read_recipe(path: Path) -> Recipe:
    if not path.is_file():
        raise InputError(f"there is no recipe {path}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, which is too large for a recipe")
    try:
        return _parse(path, tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _parse(path: Path, data: dict[str, Any]) -> Recipe:
    if (version := data.pop("version", RECIPE_VERSION)) != RECIPE_VERSION:
        raise InputError(
            f"its version is {version!r}, and this hvexport reads version = {RECIPE_VERSION}: "
            "correct it, or upgrade hvexport"
        )
    values = {key: _value(path, key, value) for key, value in data.items()}
    if "model" not in values:
        raise InputError('name the model, as in model = "mixformer-b1" or "net.py:make"')
    model, tolerances = values.pop("model"), values.pop("check", Tolerances())
    if ".py:" in model:
        model = _code_beside(path, model)
    elif model.startswith("hf:") and Path(folder := _beside(path, model[3:])).is_dir():
        model = f"hf:{folder}"
    elif model.lower().endswith(".onnx"):
        model = _beside(path, model)
    options = {_OPTIONS[key].name: value for key, value in values.items()}
    BuildOptions(**options)  # so that the error for a bad value names the recipe
    return Recipe(path, model, options, tolerances)


def _value(recipe: Path, key: str, value: Any) -> Any:
    if key not in KEYS:
        raise _unknown_key(key, "")
    kind = KEYS[key]
    value = checked_value(key, value, kind.recipe_type, kind.in_words)
    if value in ("", []):
        raise InputError(f"{key} is empty: give it {kind.in_words}, or leave it out")
    if key in _TABLES:
        for name in value.keys() - _keys_of(key):
            raise _unknown_key(name, key)
        return group_from(_TABLES[key], value, key)
    if kind is CODE_KIND:
        return _code_beside(recipe, value)
    is_path = kind is PATH or (
        kind is LABELS_KIND and isinstance(value, str) and not is_name_list(value)
    )
    return _beside(recipe, value) if is_path else value


def _code_beside(recipe: Path, name: str) -> str:
    file, colon, attribute = name.rpartition(":")
    return _beside(recipe, file) + colon + attribute if file.endswith(".py") else name


def _beside(recipe: Path, name: str) -> str:
    return str(recipe.parent / os.path.expanduser(name))  # noqa: PTH111  (Path's can raise)


def _keys_of(table: str) -> list[str]:
    return [item.name for item in fields(_TABLES[table])] if table else list(KEYS)


def _unknown_key(key: str, table: str) -> InputError:
    """Suggests the closest known key, which may belong in another table."""

    def where(name: str) -> str:
        return f"in [{name}]" if name else "at the top of a recipe"

    homes = {name: home for home in ("", *_TABLES, table) for name in _keys_of(home)}
    hint = f"there are {', '.join(sorted(_keys_of(table)))}"
    for close in get_close_matches(key.lower().replace("-", "_"), homes, n=1):
        hint = f"did you mean {close}{f', {where(homes[close])}' * (homes[close] != table)}?"
    return InputError(f"there is no key {key!r} {where(table)}: {hint}")
