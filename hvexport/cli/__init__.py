"""The command line. Each command parses its arguments, calls the API and returns an `Outcome`.

Command modules import anything heavy inside the function, which keeps `--help` quick.
"""

import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any

import typer

import hvexport
from hvexport.runtime.bench import flags
from hvexport.runtime.console import Outcome, run_command
from hvexport.runtime.progress import Display

# Command name -> "module:function" in this package, in the order that `--help` shows.
COMMANDS: dict[str, str] = {
    "list": "info:list_models",
    "onnx": "models:onnx",
    "build": "models:build",
    "verify": "bundles:verify",
    "bench": "bundles:bench",
    "predict": "bundles:predict",
    "package": "bundles:package",
    "report": "bundles:report",
    "check": "check:check",
    "doctor": "info:doctor",
}

_SHARED_FLAGS = {
    "as_json": typer.Option("--json", help=flags.JSON),
    "quiet": typer.Option("--quiet", "-q", help=flags.QUIET),
}

app = typer.Typer(
    name="hvexport",
    help=hvexport.__doc__,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hvexport {hvexport.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _display() -> Display:
    if not sys.stdout.isatty() and not sys.stderr.isatty():
        return Display()
    from hvexport.report.terminal import RichDisplay

    return RichDisplay()


def _register(name: str, function: Callable[..., Outcome]) -> None:
    """Add `function` as a command, with the flags and error handling that all commands share."""

    def command(as_json: bool, quiet: bool, **arguments: Any) -> None:
        raise typer.Exit(run_command(lambda: function(**arguments), as_json, quiet, _display()))

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = list(inspect.signature(function, eval_str=True).parameters.values()) + [
        inspect.Parameter(flag, keyword, default=False, annotation=Annotated[bool, option])
        for flag, option in _SHARED_FLAGS.items()
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=inspect.getdoc(function))(command)


for _name, _location in COMMANDS.items():
    _module, _function = _location.split(":")
    _register(_name, getattr(import_module(f"{__name__}.{_module}"), _function))


def main() -> None:
    app(prog_name="hvexport")
