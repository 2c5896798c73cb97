"""Making a command's flags from an options class."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, fields
from typing import Annotated, Any, get_type_hints

import typer

from hvexport.options.declaration import Option, declared
from hvexport.options.model import ModelOptions
from hvexport.runtime.console import Outcome

_KEYWORD = inspect.Parameter.KEYWORD_ONLY
Command = Callable[..., Outcome]


def flags_of(options: Any) -> Callable[[Command], Command]:
    """Replaces the command's `given` parameter with a flag for each option.

    The command receives in `given` the options that the user set, as keywords for the API.
    """
    # A command's own options come before those of the model.
    listed = sorted(declared(options).values(), key=lambda o: o.name in declared(ModelOptions))

    def decorate(command: Command) -> Command:
        def with_flags(**arguments: Any) -> Outcome:
            values = {option.name: _take(option, arguments) for option in listed}
            return command(**arguments, given={k: v for k, v in values.items() if _is_set(v)})

        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [item.replace(kind=_KEYWORD) for item in own if item.name != "given"]
        parameters += [parameter for option in listed for parameter in _parameters(option)]
        with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__doc__ = command.__doc__
        return with_flags

    return decorate


def _parameters(option: Option[Any, Any]) -> Iterator[inspect.Parameter]:
    if option.group:
        yield from (_group_parameter(option.group, item) for item in fields(option.group))
    elif option.kind.flag_type is not None:
        choices = option.choices
        flag = typer.Option(
            option.flag,
            metavar=option.metavar,
            help=option.text,
            autocompletion=choices and (lambda: list(choices())),
        )
        yield _parameter(option.name, option.kind.flag_type, flag)


def _group_parameter(group: Any, item: Field[Any]) -> inspect.Parameter:
    metadata = item.metadata
    default = "" if item.default in (MISSING, None) else f": {item.default:g}"
    name = metadata.get("flag", f"--{item.name.replace('_', '-')}")
    flag = typer.Option(name, metavar=metadata["metavar"], help=f"{metadata['help']}{default}.")
    kind = list[str] if "parse_flags" in metadata else get_type_hints(group)[item.name]
    return _parameter(item.name, kind, flag)


def _parameter(name: str, kind: Any, flag: Any) -> inspect.Parameter:
    hint, default = (bool, False) if kind is bool else (kind | None, None)
    return inspect.Parameter(name, _KEYWORD, default=default, annotation=Annotated[hint, flag])


def _take(option: Option[Any, Any], arguments: dict[str, Any]) -> Any:
    if not option.group:
        return arguments.pop(option.name, None)
    return {
        item.name: item.metadata.get("parse_flags", lambda value: value)(value)
        for item in fields(option.group)
        if _is_set(value := arguments.pop(item.name))
    }


def _is_set(value: Any) -> bool:
    return value is not None and value is not False and value not in ([], {})
