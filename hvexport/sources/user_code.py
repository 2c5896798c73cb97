"""`FILE.py:NAME` and `package.module:NAME`: importing an object from the user's code."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from hvexport.runtime.errors import InputError
from hvexport.sources.user_errors import describe_error


def import_object(name: str, what: str, cleanup: ExitStack) -> Any:
    """The user's folders stay importable until `cleanup` closes, as their code may import later."""
    where, _, attribute = name.rpartition(":")
    if not where or not all(part.isidentifier() for part in attribute.split(".")):
        raise InputError(f"{name}: name {what}, as FILE.py:NAME")
    code = _import(where, cleanup)
    if not hasattr(code, attribute.partition(".")[0]):
        close = get_close_matches(attribute, dir(code), n=1)
        hint = f": did you mean {close[0]}?" if close else ""
        raise InputError(f"{where} has no {attribute}{hint}")
    return reduce(getattr, attribute.split("."), code)


def import_metric(name: str, cleanup: ExitStack) -> Callable[..., float]:
    try:
        with redirect_stdout(sys.stderr):
            function: Callable[..., float] = import_object(name, "the metric's function", cleanup)
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        raise InputError(f"cannot import {name}: {describe_error(error)}") from error
    if not callable(function):
        raise InputError(f"the metric {name} is {type(function).__name__}, not a function")
    return function


def _import(where: str, cleanup: ExitStack) -> ModuleType:
    if not where.endswith(".py"):
        cleanup.enter_context(_importable([Path.cwd()]))
        return importlib.import_module(where)
    file = Path(where).expanduser().resolve()
    if not file.is_file():
        raise InputError(f"there is no file {where}")
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    # Siblings may be imported by their bare names, through the package, or from the project's top.
    cleanup.enter_context(_importable(list(dict.fromkeys([root, file.parent, Path.cwd()]))))
    package = ".".join(file.parent.relative_to(root).parts)
    if package and file.stem.isidentifier():
        return importlib.import_module(f"{package}.{file.stem}".removesuffix(".__init__"))
    # A file such as `resnet.py` or `types.py` must not be taken for a module already loaded.
    name = file.stem if file.stem.isidentifier() and file.stem not in sys.modules else None
    spec = importlib.util.spec_from_file_location(name or f"_hvexport_{len(sys.modules)}", file)
    assert spec and spec.loader
    code = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(code)
    return code


@contextmanager
def _importable(folders: list[Path]) -> Iterator[None]:
    """Unloads the modules from `folders` on exit, since another project may reuse their names."""
    before, arguments = set(sys.modules), sys.argv
    new_folders = [folder for folder in folders if str(folder) not in sys.path]
    sys.path[:0] = map(str, folders)
    sys.argv = arguments[:1]  # Research code often parses the command line on import.
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.argv = arguments
        added = set(sys.modules) - before
        theirs = {name for name in added if "." not in name and _lies_in(name, new_folders)}
        for name in added:
            if name.partition(".")[0] in theirs:
                del sys.modules[name]
        for folder in map(str, folders):
            if folder in sys.path:
                sys.path.remove(folder)


def _lies_in(name: str, folders: list[Path]) -> bool:
    spec = getattr(sys.modules[name], "__spec__", None)
    paths = (spec.submodule_search_locations or [spec.origin]) if spec else []
    return any(path and Path(path).parent in folders for path in paths)
