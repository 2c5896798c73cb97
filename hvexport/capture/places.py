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

_CAPTURE = Path(__file__).parent
_MACHINERY = (Path(torch.__file__).parent, _CAPTURE, _CAPTURE.with_name("jobs"))


@dataclass(frozen=True)
class Place:
    module: str  # a path such as `stages.0.attn`; empty for the model's own `forward`
    line: str | None

    def __str__(self) -> str:
        module = f"module {self.module}" if self.module else "the model's own forward"
        return f"{module} ({self.line})" if self.line else module


def place_of(node: ir.Node) -> Place:
    return Place(module_of(node), node.metadata_props.get(LINE))


@cache
def model_file(filename: str) -> str | None:
    """The file's bare name, unless it is part of PyTorch or of the capture."""
    path = Path(filename)
    return None if any(map(path.is_relative_to, _MACHINERY)) else path.name


def place_in(frames: Iterable[tuple[FrameType, int]], paths: dict[int, str]) -> Place | None:
    """The innermost module of the model, and line of its own code, in a stack given inside out."""
    module, line, candidate = None, None, None
    for frame, number in frames:
        code = frame.f_code
        if candidate is None and (file := model_file(code.co_filename)):
            candidate = f"{file}:{number}"
        if code.co_name == "_call_impl":
            # A line counts once a module is seen to have called it, which rules out our callers.
            line = candidate
            if module is None:
                module = paths.get(id(frame.f_locals.get("self")))
            if module is not None and (line is not None or module == ""):
                break
    return None if module is None else Place(module, line)


def module_paths(model: nn.Module) -> dict[int, str]:
    return {id(module): path for path, module in model.named_modules()}


def explain(error: BaseException, model: nn.Module) -> str:
    """An exception in one line, with the place in `model` that raised it."""
    frames = list(traceback.walk_tb(error.__traceback__))
    place = place_in(reversed(frames), module_paths(model))
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    return f"({cause})" if place is None else f"in {place}: {cause}"


def describe_frame(frame: traceback.FrameSummary | str | None) -> str:
    if not isinstance(frame, traceback.FrameSummary):
        return "the model"
    return f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
