"""`check`: export regression tests for any number of recipes."""

import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from hvexport.build.recipe import read_recipe
from hvexport.regression.junit import check_replaceable, write_junit
from hvexport.regression.results import CheckReport, RecipeResult
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.records import from_json

PathName = str | os.PathLike[str]


def check(
    recipes: PathName | Sequence[PathName],
    *,
    update: bool = False,
    shard: str | None = None,
    junit: PathName | None = None,
    summary: PathName | None = None,
) -> CheckReport:
    """Checks each recipe, or each in a folder, against its baseline, which `update` rewrites.

    `shard` is `I/N`, counted from 1. Markdown is appended to `summary`. A recipe that fails or
    cannot be used raises nothing: see `CheckReport.passed`.
    """
    paths = _in_shard(
        _find([recipes] if isinstance(recipes, str | os.PathLike) else recipes), shard
    )
    if junit:
        check_replaceable(Path(junit))
    results = []
    for number, path in enumerate(paths, 1):
        log.info("%s %s (%d of %d)", "updating" if update else "checking", path, number, len(paths))
        start = time.monotonic()
        results.append(_check_in_subprocess(path, update))
        results[-1].seconds = round(time.monotonic() - start, 1)
        if len(paths) > 1:
            log.info("%s: %s", path, results[-1].status)
    report = CheckReport(results)
    if junit:
        write_junit(report, Path(junit))
    if summary:
        with Path(summary).open("a", encoding="utf-8") as file:
            file.write(report.markdown())
    return report


def _find(names: Sequence[PathName]) -> list[Path]:
    """Sorted, so that all jobs of a CI matrix agree on the shards."""
    paths: list[Path] = []
    for path in map(Path, names):
        paths += path.glob("*.toml") if path.is_dir() else [path]
        if path.is_dir() and not any(path.glob("*.toml")):
            raise InputError(f"{path} holds no recipe (*.toml)")
    if not paths:
        raise InputError("name at least one recipe")
    return sorted({path.resolve(): path for path in paths}.values(), key=Path.as_posix)


def _in_shard(paths: list[Path], shard: str | None) -> list[Path]:
    if shard is None:
        return paths
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard is I/N with I from 1 to N, such as 2/4, not {shard!r}")
    return paths[int(match[1]) - 1 :: int(match[2])]


def _check_in_subprocess(path: Path, update: bool) -> RecipeResult:
    """A crash in a runtime, or running out of memory, then ends only this recipe's check."""
    try:
        read_recipe(path)  # reports a misspelt key without waiting for torch to load
    except (InputError, OSError) as fault:
        return RecipeResult(str(path), error=str(fault), bad_input=True)
    flags = ["--update"] * update + ["--quiet"] * (not log.isEnabledFor(logging.INFO))
    with tempfile.TemporaryDirectory(prefix="hvexport-") as scratch:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "hvexport.regression.recipe_check", str(path), *flags],
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": scratch},
        )
    try:
        # The user's code may print more after the result, as the process exits.
        answer, _ = json.JSONDecoder().raw_decode(done.stdout.decode(errors="replace"))
    except ValueError:
        how = f"signal {-done.returncode}" if done.returncode < 0 else f"status {done.returncode}"
        error = f"the build's process died with {how}: it crashed, or ran out of memory"
        return RecipeResult(str(path), error=error)
    if done.returncode and "exit_status" in answer:
        bad_input = answer["exit_status"] == InputError.exit_status
        return RecipeResult(str(path), error=answer["error"], bad_input=bad_input)
    return from_json(RecipeResult, answer, f"the result for {path}")
