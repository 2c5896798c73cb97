"""Dataclasses to JSON and back, checked against their annotations."""

import json
import math
import os
import types
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from hvexport.runtime.errors import InputError

Record = TypeVar("Record")

FLATTENED = {"flattened": True}
"""Field metadata: this dictionary's entries are stored beside the other fields, not under a key."""
NOT_STORED = {"stored": False}
"""Field metadata: this field is left out of the JSON, and reads back as its default."""

_hints = cache(get_type_hints)


def stored_as(key: str) -> dict[str, str]:
    """Field metadata: the key that a released format uses for this field."""
    return {"key": key}


def stored_name(item: Field[Any]) -> str:
    return str(item.metadata.get("key", item.name))


def to_json(value: Any) -> Any:
    """Converts `value` to JSON types. JSON has no infinity or NaN, so those become strings."""
    if is_dataclass(value):
        data: dict[str, Any] = {}
        for item in (item for item in fields(value) if item.metadata != NOT_STORED):
            own = to_json(getattr(value, item.name))
            data.update(own if item.metadata == FLATTENED else {stored_name(item): own})
        return data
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


def dumps_by_line(data: Any, depth: int = 99, indent: str = "") -> str:
    """JSON with one entry per line, down to `depth`, so that a diff shows only what changed.

    Entries that are None are left out, and a list of numbers stays on one line.
    """
    inner = indent + "  "
    if depth and data and isinstance(data, dict):
        entries = ((key, value) for key, value in data.items() if value is not None)
        items = [f"{json.dumps(k)}: {dumps_by_line(v, depth - 1, inner)}" for k, v in entries]
        return f"{{\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}}}"
    if depth and data and isinstance(data, list) and isinstance(data[0], str):
        return json.dumps(data, indent=2).replace("\n", f"\n{indent}")
    return json.dumps(data, separators=None if depth else (",", ":"))


def from_json(kind: type[Record], data: Any, where: str) -> Record:
    """Converts `data` to `kind`, or raises an error that names the bad field of `where`."""
    try:
        record: Record = _convert(kind, data, "")
    except TypeError as error:
        raise InputError(f"{where} is damaged: {error}") from error
    return record


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` atomically, so that a crash or a full disk leaves the old file intact."""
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
    if isinstance(kind, TypeVar):
        return _convert(kind.__bound__, data, at)
    if is_dataclass(origin):
        return _convert(origin, data, at)
    if kind is Any or (origin is Literal and data in members):
        return data
    if origin in (Union, types.UnionType):
        errors = []
        for member in members:
            try:
                return _convert(member, data, at)
            except TypeError as error:
                errors.append(error)
        raise errors[0]
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(data, dict):
        values = {}
        for item in fields(kind):
            key = stored_name(item)
            key_path = f"{at}.{key}".lstrip(".")
            if item.metadata == FLATTENED:
                taken = set(map(stored_name, fields(kind)))
                values[item.name] = {k: v for k, v in data.items() if k not in taken}
            elif key in data and item.metadata != NOT_STORED:
                values[item.name] = _convert(_hints(kind)[item.name], data[key], key_path)
            elif item.default is MISSING and item.default_factory is MISSING:
                raise TypeError(f"{key_path} is missing")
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
