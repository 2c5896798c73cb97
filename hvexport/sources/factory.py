"""`FILE.py:FACTORY` and `package.module:FACTORY`: import the user's code, and call it."""

import sys
from contextlib import ExitStack, redirect_stdout

from torch import nn

from hvexport.options.model import ModelOptions
from hvexport.runtime.errors import InputError
from hvexport.sources.untrained import seeded
from hvexport.sources.user_code import import_object
from hvexport.sources.user_errors import describe_error


def call_factory(name: str, options: ModelOptions, cleanup: ExitStack) -> nn.Module:
    try:
        # The seed makes a factory that loads no weights give the same model on every run.
        with seeded(), redirect_stdout(sys.stderr):
            factory = import_object(name, "the function or class that makes the model", cleanup)
            made = factory if isinstance(factory, nn.Module) else factory(**options.args)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        hint = ". Pass its arguments with --arg KEY=VALUE" if isinstance(error, TypeError) else ""
        raise InputError(f"cannot make {name}: {describe_error(error)}{hint}") from error
    if made is factory and options.args:
        raise InputError(f"{name} is a module that is already made, so it takes no --arg")
    if not isinstance(made, nn.Module):
        raise InputError(f"{name} returned {type(made).__name__}, not an nn.Module")
    return made
