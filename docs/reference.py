"""Write cli.md and api.md from the commands' and the functions' own declarations.

python docs/reference.py
"""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer.main

import hvexport
from hvexport.cli import app
from hvexport.options.build import BuildOptions
from hvexport.options.declaration import declared
from hvexport.options.export import ExportOptions
from hvexport.runtime.bundle.model import Model

DOCS = Path(__file__).parent
_GENERATED = "<!-- Written by `python docs/reference.py`. Edit that script, or the code. -->"
_CLI = """\
# Command line

- The exit status is 0 on success, 1 when a parity or regression check fails, 2 for bad input, and 3
  for an unexpected error. `HVEXPORT_DEBUG=1` shows that error's traceback.
- Results go to stdout, and progress to stderr. A terminal gets drawn tables and a progress bar, and
  a pipe gets plain lines.
- `hvexport --install-completion` sets up Tab completion for commands, models and targets.

Every command takes these options:
"""
_API = """\
# Python API

Every name here is in the `hvexport` package. A device that imports it from a bundle's `bench.pyz`
has `load`, `predict`, `verify`, `bench` and `doctor`. Progress goes to the `hvexport` logger, at
the INFO level.

Bad input raises `InputError`, and a failed parity or accuracy check raises `CheckFailed`. Both are
kinds of `HvexportError`.
"""
_WITH_KEYWORDS = {"build": BuildOptions, "export_onnx": ExportOptions}


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(headings), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parameter_row(parameter: Any) -> tuple[str, str]:
    if parameter.param_type_name == "argument":
        return f"`{parameter.metavar}`", parameter.help
    words = [", ".join([*parameter.opts, *parameter.secondary_opts]), parameter.metavar]
    has_default = not parameter.is_flag and parameter.default not in (None, (), [])
    repeats = parameter.multiple and "repeat" not in parameter.help
    more = f" Default: {parameter.default}." * has_default + " Repeatable." * repeats
    return f"`{' '.join(filter(None, words))}`", parameter.help + more


def cli_page() -> str:
    commands: dict[str, Any] = typer.main.get_command(app).commands  # type: ignore[attr-defined]
    rows = {name: list(map(parameter_row, own.params)) for name, own in commands.items()}
    everywhere = [row for row in rows["build"] if all(row in own for own in rows.values())]
    of_models = [row for row in rows["build"] if row in rows["onnx"] and row not in everywhere]
    headings = ("Argument", "Meaning")
    parts = [_CLI.rstrip(), table(headings, everywhere)]
    for name, command in commands.items():
        takes_model = all(row in rows[name] for row in of_models)
        own = [row for row in rows[name] if row not in everywhere + of_models * takes_model]
        parts += [f"## `hvexport {name}`", inspect.cleandoc(command.help)]
        parts += ["It also takes [the model's arguments](#the-models-arguments)."] * takes_model
        parts += [table(headings, own)] * bool(own)
    return "\n\n".join([*parts, "## The model's arguments", table(headings, of_models)])


def function_section(name: str, function: Any, level: str = "##") -> str:
    signature, text = inspect.signature(function), inspect.getdoc(function) or ""
    parameters = [
        own.replace(annotation=own.empty)
        for own in signature.parameters.values()
        if own.name != "self" and not (name in _WITH_KEYWORDS and own.kind is own.KEYWORD_ONLY)
    ]
    if name in _WITH_KEYWORDS:
        parameters.append(inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD))
        text = text.partition("\nKeywords:")[0].rstrip() + "\n\nSee [the keywords](#keywords)."
    call = name + inspect.Signature(parameters).format(max_width=100 - len(name))
    return f"{level} `{name}`\n\n```text\n{call}\n```\n\n{text}".rstrip()


def keywords_table() -> str:
    options = {name: declared(own) for name, own in _WITH_KEYWORDS.items()}
    rows = []
    for keyword, option in (options["build"] | options["export_onnx"]).items():
        takers = [name for name, own in options.items() if keyword in own]
        only = f" Only in `{takers[0]}`." * (len(takers) == 1)
        has_flag = option.kind.flag_type is not None and not option.group
        rows.append((f"`{keyword}`", (f"As `{option.flag}`." if has_flag else option.text) + only))
    return table(("Keyword", "Meaning"), rows)


def api_page() -> str:
    functions = {name: getattr(hvexport, name) for name in hvexport.__all__ if name.islower()}
    methods = {n: own for n, own in vars(Model).items() if n[0] != "_" and inspect.getdoc(own)}
    return "\n\n".join(
        [
            _API.rstrip(),
            *(function_section(name, own) for name, own in functions.items()),
            f"## The model that `load` returns\n\n{inspect.getdoc(Model)}",
            *(function_section(f"model.{name}", own, "###") for name, own in methods.items()),
            "## Keywords\n\n`build` and `export_onnx` take [the command line's options](cli.md).",
            keywords_table(),
        ]
    )


def pages() -> dict[Path, str]:
    texts = {"cli.md": cli_page(), "api.md": api_page()}
    return {DOCS / name: f"{_GENERATED}\n\n{text}\n" for name, text in texts.items()}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
