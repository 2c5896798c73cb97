"""Dataclasses to JSON and back, checked against their annotations."""

import json
import math
import os
import types
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from hvexport.runtime.errors import InputError

Record = TypeVar("Record")

_hints = cache(get_type_hints)


def to_json(value: Any) -> Any:
    """Plain JSON values. JSON has no infinity or NaN, so those become text."""
    if is_dataclass(value):
        return {item.name: to_json(getattr(value, item.name)) for item in fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, PurePath):
        return str(value)
    return to_json(value.tolist()) if hasattr(value, "tolist") else value


def significant(number: float, digits: int = 5) -> float:
    """Rounded, so that a stored file is short and does not change with the last bit."""
    return float(f"{number:.{digits}g}")


def dumps(value: Any) -> str:
    return json.dumps(to_json(value), indent=1)


def from_json(kind: type[Record], data: Any, where: str) -> Record:
    """`data` as a `kind`, or an error that says which field of `where` is wrong."""
    try:
        record: Record = _convert(kind, data, "")
    except TypeError as error:
        raise InputError(f"{where} is damaged: {error}") from error
    return record


def read_versioned(path: Path, kind: str, version: int) -> dict[str, Any]:
    """A JSON file whose `format` is `kind`, at `version` or older."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is truncated or is not JSON ({error})") from error
    if not isinstance(data, dict) or data.get("format") != kind:
        raise InputError(f"{path} is not in the {kind} format")
    found = data.get("format_version")
    if not isinstance(found, int) or found > version:
        raise InputError(
            f"{path} has {kind} format version {found}, and this hvexport reads up to "
            f"{version}: upgrade hvexport"
        )
    return data


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a crash or a full disk leaves the old file."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _convert(kind: Any, data: Any, at: str) -> Any:
    origin, members = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Literal and data in members):
        return data
    if origin in (Union, types.UnionType):
        faults = []
        for member in members:
            try:
                return _convert(member, data, at)
            except TypeError as error:
                faults.append(error)
        raise faults[0]
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        values = {}
        for item in fields(kind):
            place = f"{at}.{item.name}".lstrip(".")
            if item.name in data:
                values[item.name] = _convert(_hints(kind)[item.name], data[item.name], place)
            elif item.default is MISSING and item.default_factory is MISSING:
                raise TypeError(f"{place} is missing")
        return kind(**values)
    if origin is dict and isinstance(data, dict):
        return {key: _convert(members[1], item, f"{at}.{key}") for key, item in data.items()}
    if origin in (list, tuple) and isinstance(data, list):
        kinds = members if origin is tuple and ... not in members else members[:1] * len(data)
        if len(kinds) == len(data):
            return origin(_convert(kinds[i], item, f"{at}[{i}]") for i, item in enumerate(data))
    if kind is float and (type(data) is int or data in ("inf", "-inf", "nan")):
        return float(data)
    if type(data) is kind:
        return data
    raise TypeError(f"{at or 'it'} cannot be {data!r:.40}")
