"""Export regression tests in pytest or unittest."""

import os


def assert_no_regression(recipe: str | os.PathLike[str]) -> None:
    """Fails with the differences if `recipe` no longer builds what its baseline records."""
    # Imported here so that collecting tests does not load torch.
    from hvexport.regression.recipe_check import check_recipe

    __tracebackhide__ = True
    result = check_recipe(recipe)
    if not result.passed:
        raise AssertionError(str(result))
