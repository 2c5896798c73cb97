"""Checking one recipe in this process. `check` runs this module once for each recipe."""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvexport.build.pipeline import build
from hvexport.build.recipe import Recipe, read_recipe
from hvexport.regression.baseline import (
    Baseline,
    describe_bundle,
    read_baseline,
    seeded_outputs,
    write_baseline,
)
from hvexport.regression.differences import Outputs, changed_versions, differences
from hvexport.regression.latency import Speedups, baseline_speedups, latency_differences, speedups
from hvexport.regression.results import Difference, RecipeResult
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.console import Outcome, run_command
from hvexport.runtime.contention import BUSY
from hvexport.runtime.errors import CheckFailed, InputError
from hvexport.runtime.table import accuracy_notes

_NOT_CHECKED = {
    "simulated": "was not run on a GPU: its accuracy is simulated, and its latency unchecked",
    "unchecked": "has no validation images, so its accuracy is unchecked: give val",
}


def check_recipe(path: str | os.PathLike[str], update: bool = False) -> RecipeResult:
    """Builds the recipe and compares it with its baseline, or with `update` rewrites the baseline.

    Raises `InputError` where the recipe, its baseline or its model cannot be used.
    """
    recipe, old = read_recipe(Path(path)), None
    try:
        old = read_baseline(recipe.baseline_path)
    except InputError:
        if not update:
            raise
    result = RecipeResult(str(path))
    if old:
        result.versions = changed_versions(old)
    try:
        new, manifest, outputs = _build(recipe, old.tuning if old and not update else {})
        measured, result.accuracy = speedups(manifest), accuracy_notes(manifest, manifest.kept)
        if manifest.busy:
            text = f"{BUSY}, so latency was neither checked nor recorded"
            result.differences.append(Difference("latency", text, fails=False))

        def measure_again() -> Speedups:
            return speedups(_build(recipe, new.tuning)[1])

        result.speedups = {key: round(speedup.by_rounds, 2) for key, speedup in measured.items()}
        if old:
            result.differences += differences(old, new, outputs, recipe)
        if update:
            result.speedups = baseline_speedups(measured, measure_again)
        elif old:
            allowed = recipe.tolerances.latency_loss
            result.differences += latency_differences(old, new, allowed, measured, measure_again)
    except CheckFailed as error:
        result.differences.append(Difference("parity", str(error)))
        return result
    for key, metrics in new.candidates.items():
        metrics.speedup = result.speedups.get(key)
        if metrics.checked in _NOT_CHECKED:
            text = f"{key} {_NOT_CHECKED[metrics.checked]}"
            result.differences.append(Difference("parity", text, fails=False))
    if update:
        write_baseline(new, recipe.baseline_path)
        result.differences = [replace(item, fails=False) for item in result.differences]
        result.wrote = str(recipe.baseline_path)
    return result


def _build(recipe: Recipe, tuning: dict[str, dict[str, Any]]) -> tuple[Baseline, Manifest, Outputs]:
    with tempfile.TemporaryDirectory(prefix="hvexport-") as folder:
        built = build(recipe.model, Path(folder, "bundle"), **recipe.options, tuning=tuning)
        bundle = Bundle(built)
        return describe_bundle(bundle), built.manifest, seeded_outputs(bundle)


def _main(path: str, *flags: str) -> int:
    """An error goes into the result, so that `check` reports it once, among the others."""

    def command() -> Outcome:
        try:
            return Outcome(check_recipe(path, "--update" in flags))
        except InputError as error:
            return Outcome(RecipeResult(path, error=str(error), bad_input=True))

    return run_command(command, as_json=True, quiet="--quiet" in flags)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
