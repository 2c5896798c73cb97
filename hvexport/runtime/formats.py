"""The version of each stored format, and how files of earlier versions are read.

When a format changes, raise its version here. A new field with a default needs nothing more. Any
other change needs an `upgrade` function, and a file in `tests/released` that tests it.

| Format | Version 2 adds | When version 1 is read |
|---|---|---|
| Bundle | `task`, `busy`, `batched`, `role`, `roles` | Inferred from shapes and file names |
| Calibration table | `probe` | A changed model is detected only if the error is large |
| Baseline | `labels`, `task`, `channel_values` | Those are skipped; outputs compare by 2-norm |
| Bench result | `busy` | It is false |
| ONNX metadata | `hvexport.task` | Inferred from the outputs |
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.scores import score_candidates

Data = dict[str, Any]


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    upgrade: Callable[[Data], Data] = dict
    """Converts data of any version to the current version."""

    @property
    def header(self) -> Data:
        return {"format": self.name, "format_version": self.version}

    def read(self, path: Path) -> Data:
        return self.upgrade(self.read_as_stored(path))

    def read_as_stored(self, path: Path) -> Data:
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is truncated or is not JSON ({error})") from error
        if not isinstance(data, dict) or data.get("format") != self.name:
            raise InputError(f"{path} is not in the {self.name} format")
        found = data.get("format_version")
        if not isinstance(found, int) or found > self.version:
            raise InputError(
                f"{path} has {self.name} format version {found}, and this hvexport reads up to "
                f"{self.version}: upgrade hvexport"
            )
        return data


def _upgrade_bundle(data: Data) -> Data:
    """`format_version` stays as it is, since the bundle's own `bench.pyz` must still read it."""
    if data["format_version"] > 1:
        return data
    columns = {
        spec["name"]: spec["shape"][1]
        for spec in data["outputs"]
        if spec["dtype"].startswith("float") and len(spec["shape"]) == 2
        if isinstance(spec["shape"][1], int)
    }
    task: Data = {"name": "tensor"}
    if scores := score_candidates(columns, len(data["labels"] or ())):
        task = {"name": "classification", "scores": scores, "classes": columns[scores[0]]}
    return data | {"task": task, "candidates": list(map(_upgrade_candidate, data["candidates"]))}


def _upgrade_candidate(candidate: Data) -> Data:
    by_suffix = {".bin": "weights", ".engine": "engine"}
    roles = [by_suffix.get(PurePosixPath(name).suffix, "model") for name in candidate["files"]]
    role = "unoptimized" if candidate["name"] == "plain" else "deployable"
    return candidate | {"roles": roles, "role": role}


BUNDLE_FORMAT = Format("hvexport-bundle", 2, _upgrade_bundle)
TABLE_FORMAT = Format("hvexport-calibration", 2)
BASELINE_FORMAT = Format("hvexport-baseline", 2)
BENCH_FORMAT = Format("hvexport-bench", 2)
WORST_IMAGES_FORMAT = Format("hvexport-worst-images", 1)
RECIPE_VERSION = 1
ONNX_METADATA_VERSION = 2
