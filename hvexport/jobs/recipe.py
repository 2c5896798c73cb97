"""Recipes: a model, and how to build and check it, in a TOML file."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_type_hints

from hvexport.jobs.build_options import BuildOptions
from hvexport.options import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.labels import lists_names
from hvexport.runtime.metrics import Budget
from hvexport.runtime.records import from_json
from hvexport.runtime.tensorrt_build import EngineOptions

VERSION = 1
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Tolerances:
    """How far a check may stray from its baseline, each as a fraction of the baseline's figure."""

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


_TABLES: dict[str, type[Any]] = {"budget": Budget, "engine": EngineOptions, "check": Tolerances}
_PATHS = ("weights", "labels", "calibration", "val", "timing_cache")
# Giving one key of a group replaces all that the recipe says about that group.
_RIVALS = ({"weights", "pretrained", "untrained"}, {"size", "inputs"})

# Each top-level key, under what it takes in words and as a type.
_KINDS: list[tuple[str, Any, str]] = [
    ("text in quotes", str, "model weights_key crop_mode interpolation effort ranges"),
    ("a path in quotes", str, "weights calibration val timing_cache"),
    ("true or false", bool, "pretrained untrained dynamic_size features"),
    ("true or false", bool, "this_cpu_only exact_activations uint8_input"),
    ("a whole number", int, "version opset threads"),
    ("a number", float, "crop"),
    ('a number or "dynamic"', int | str, "batch"),
    ('a side, or "HxW"', int | str | list[int], "size"),
    ("a list of numbers", float | str | list[float], "mean std"),
    ("a list of names in quotes", str | list[str], "targets precisions"),
    ("a path, or a list of names", str | list[str], "labels"),
    ('a list such as ["mask=1x1x64x64"]', str | list[str] | dict[str, str | list[int]], "inputs"),
    ("a table", dict[str, Any], "args budget engine check"),
]
KEYS = {key: (words, kind) for words, kind, keys in _KINDS for key in keys.split()}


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
    model: Any, output: str | os.PathLike[str] | None, options: Mapping[str, Any]
) -> tuple[Any, str | os.PathLike[str] | None, dict[str, Any]]:
    """`build`'s arguments, with a recipe opened up and `options` laid over what it says.

    `budget` and `engine` may be mappings, which then replace only the fields that they hold.
    """
    merged: dict[str, Any] = {}
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".toml":
        recipe = read_recipe(Path(model))
        model, merged = recipe.model, dict(recipe.options)
        output = f"{recipe.path.stem}.bundle" if output is None else output
        for group in _RIVALS:
            if any(options.get(key) for key in group):
                merged = {key: value for key, value in merged.items() if key not in group}
        if options.get("untrained") or options.get("pretrained"):
            merged.pop("weights_key", None)
    for key, value in options.items():
        if key in ("budget", "engine") and isinstance(value, Mapping):
            before = vars(merged[key]) if key in merged else {}
            value = _TABLES[key](**before | _checked(value, key))
        elif key == "args" and key in merged:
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
    if (version := data.pop("version", VERSION)) != VERSION:
        raise InputError(
            f"its version is {version!r}, and this hvexport reads version = {VERSION}: "
            "correct it, or upgrade hvexport"
        )
    options = _checked(data, "")
    if "model" not in options:
        raise InputError('name the model, as in model = "mixformer-b1" or "net.py:make"')
    for key, table in _TABLES.items():
        if key in options:
            options[key] = table(**_checked(options[key], key))
    for key in _PATHS:
        if isinstance(options.get(key), str) and not (
            key == "labels" and lists_names(options[key])
        ):
            options[key] = _beside(path, options[key])
    if "precisions" in options:
        options["precision"] = options.pop("precisions")
    model, tolerances = options.pop("model"), options.pop("check", Tolerances())
    file, colon, factory = model.rpartition(":")
    if file.endswith(".py"):
        model = _beside(path, file) + colon + factory
    elif model.lower().endswith(".onnx"):
        model = _beside(path, model)
    for kind in (ModelOptions, BuildOptions):  # so that a bad value is laid at the recipe's door
        kind(**{item.name: options[item.name] for item in fields(kind) if item.name in options})
    return Recipe(path, model, options, tolerances)


def _beside(recipe: Path, name: str) -> str:
    return str(recipe.parent / os.path.expanduser(name))  # noqa: PTH111  (which never raises)


def _checked(values: Mapping[str, Any], table: str) -> dict[str, Any]:
    """`values`, once each is found to be a key of `table` that holds the right type."""
    known, checked = _keys_of(table), {}
    for key, value in values.items():
        if key not in known:
            raise InputError(f"there is no key {key!r} {_place(table)}: {_suggestion(key, table)}")
        words, kind = known[key]
        try:
            checked[key] = from_json(kind, value, key)
        except InputError as error:
            raise InputError(f"{key} takes {words}, not {value!r:.60}") from error
        if not table and value in ("", []):
            raise InputError(f"{key} is empty: give it {words}, or leave it out")
    return checked


def _keys_of(table: str) -> dict[str, tuple[str, Any]]:
    if not table:
        return KEYS
    words = {
        "shapes": "three shapes for each input, as in {input = [[1, 8], [2, 8], [4, 8]]}",
        "compute_capabilities": 'a list such as ["8.9"]',
    }
    hints = get_type_hints(_TABLES[table])
    return {key: (words.get(key, "a number"), kind) for key, kind in hints.items()}


def _place(table: str) -> str:
    return f"in [{table}]" if table else "at the top of a recipe"


def _suggestion(key: str, table: str) -> str:
    homes = {name: home for home in ("", *_TABLES, table) for name in _keys_of(home)}
    close = get_close_matches(key.lower().replace("-", "_"), homes, n=1)
    if not close:
        return f"there are {', '.join(sorted(_keys_of(table)))}"
    elsewhere = "" if homes[close[0]] == table else f", {_place(homes[close[0]])}"
    return f"did you mean {close[0]}{elsewhere}?"
