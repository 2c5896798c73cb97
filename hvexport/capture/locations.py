"""Where in the user's model something happened: the module, and the line of its source."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import onnx_ir as ir
import torch
from torch import nn

from hvexport.graph.edit import module_of
from hvexport.graph.files import LINE
from hvexport.sources.user_errors import is_library

_PACKAGE = Path(__file__).parents[1]
_MACHINERY = (
    Path(torch.__file__).parent,
    *(_PACKAGE / name for name in ("sources", "capture", "export", "build")),
)


@dataclass(frozen=True)
class SourceLocation:
    module: str  # a path such as `stages.0.attn`; empty for the model's own `forward`
    line: str | None

    def __str__(self) -> str:
        module = f"module {self.module}" if self.module else "the model's own forward"
        return f"{module} ({self.line})" if self.line else module


def location_of(node: ir.Node) -> SourceLocation:
    return SourceLocation(module_of(node), node.metadata_props.get(LINE))


@cache
def model_file(filename: str) -> str | None:
    """The file's bare name, unless it is part of PyTorch or of the capture."""
    path = Path(filename)
    return None if any(map(path.is_relative_to, _MACHINERY)) else path.name


def location_in(
    frames: Iterable[tuple[FrameType, int]], paths: dict[int, str]
) -> SourceLocation | None:
    """The innermost module of the model and line of its code, given frames innermost first.

    A line of the user's code is preferred to a line of a library that it called.
    """
    module, line = None, None
    own: str | None = None
    library: str | None = None
    for frame, number in frames:
        code = frame.f_code
        if own is None and (file := model_file(code.co_filename)):
            if is_library(code.co_filename):
                library = library or f"{file}:{number}"
            else:
                own = f"{file}:{number}"
        if code.co_name == "_call_impl":
            # Only lines that run inside a module call count, which excludes hvexport's own callers.
            line, path = own or library, paths.get(id(frame.f_locals.get("self")))
            module = path if module is None else module
            if module is not None and (own is not None or path == ""):
                break
    return None if module is None else SourceLocation(module, line)


def module_paths(model: nn.Module) -> dict[int, str]:
    return {id(module): path for path, module in model.named_modules()}


def explain(error: BaseException, model: nn.Module) -> str:
    """An exception in one line, with the source location in `model` that raised it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    location = location_in(reversed(frames), module_paths(model))
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return f"({cause})" if location is None else f"in {location}: {cause}"


def describe_frame(frame: traceback.FrameSummary | str | None) -> str:
    if not isinstance(frame, traceback.FrameSummary):
        return "the model"
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
