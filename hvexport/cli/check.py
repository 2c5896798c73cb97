"""`hvexport check`."""

from pathlib import Path
from typing import Annotated

import typer

import hvexport
from hvexport.runtime.console import Outcome
from hvexport.runtime.errors import InputError


def check(
    recipes: Annotated[
        list[Path], typer.Argument(metavar="RECIPE.toml...", help="Recipes, or folders of them.")
    ],
    update: Annotated[
        bool, typer.Option("--update", help="Tune again, and write each recipe's baseline.")
    ] = False,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    summary: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="GITHUB_STEP_SUMMARY", help="Append Markdown."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run every Nth recipe, starting at the Ith.")
    ] = None,
) -> Outcome:
    """Build recipes, and fail where one has regressed from its baseline."""
    report = hvexport.check(recipes, update=update, shard=shard, junit=junit, summary=summary)
    unusable = [result for result in report.recipes if result.bad_input]
    if unusable and unusable == report.recipes:
        raise InputError("\n".join(str(result.error) for result in unusable))
    return Outcome(report, [str(report)], report.passed, bool(unusable))
