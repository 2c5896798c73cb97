"""Where a model's Python code reads a tensor's value, which no trace can follow.

1. A check, such as `assert x.isfinite().all()` or `if bad.any(): raise`, is left out of the file.
2. A value that does not come from the input's contents, such as a size, can be fixed in the file.
3. Any other read would freeze one branch into the file, so the export is refused.
"""

import ast
import linecache
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from hvexport.capture.locations import SourceLocation, location_in, module_paths
from hvexport.sources.user_errors import is_library

READS = {
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__", "item"),
    *("tolist", "numpy", "is_nonzero", "equal", "allclose"),
}
_OF_SHAPE_ALONE = {
    *("size", "numel", "_shape_as_tensor", "new_zeros", "new_ones", "new_empty", "zeros_like"),
    *("ones_like", "__len__"),
}
_OF_FIRST_ALONE = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_OF_THE_REST = {"new_tensor", "new_full", "full_like"}
_REPORTS = {"print", "warn", "warning", "error", "info", "debug"}

Line = tuple[CodeType, int]
"""A function's code, and the bytecode offset of an instruction in it."""


@dataclass(frozen=True)
class Read:
    line: Line
    location: SourceLocation
    value: Any
    is_check: bool
    of_contents: bool
    is_users_branch: bool


class ValueReads(TorchFunctionMode):
    """Records each read that the model makes while this mode is on."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.reads: list[Read] = []
        self.uses_doubles = False
        self._paths = module_paths(model)
        # Whatever is not known to be independent of the input's contents counts as dependent.
        self._independent: Any = WeakTensorKeyDictionary()
        for tensor in tensors_in([vars(part) for part in model.modules()]):
            self._independent[tensor] = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = "size" if func.__self__.__name__ == "shape" else name  # type: ignore[attr-defined]
        sources = tensors_in((args, kwargs))
        if name in _OF_SHAPE_ALONE:
            sources = []
        elif name in _OF_FIRST_ALONE | _OF_THE_REST:
            sources = sources[:1] if name in _OF_FIRST_ALONE else sources[1:]
        independent = all(tensor in self._independent for tensor in sources)
        if name in READS:
            self._record(name, result, not independent)
        made = (
            list(result) if isinstance(result, torch.Size) else result
        )  # TorchScript traces sizes
        for tensor in tensors_in(args[0] if name == "__setitem__" else made):
            self.uses_doubles |= tensor.dtype == torch.float64 and tensor.dim() > 0
            if independent:
                self._independent[tensor] = True
            else:  # a write into a view reaches its base too
                for written in (tensor, tensor._base):
                    if written is not None and written in self._independent:
                        del self._independent[written]
        return result

    def _record(self, name: str, value: Any, of_contents: bool) -> None:
        frame = reading_frame()
        file, location = (
            frame.f_code.co_filename,
            location_in(traceback.walk_stack(frame), self._paths),
        )
        is_check = frame.f_lineno in _check_lines(
            "".join(linecache.getlines(file, frame.f_globals))
        )
        branch = name == "__bool__" and not is_library(file)
        line = (frame.f_code, frame.f_lasti)
        self.reads.append(
            Read(line, location or SourceLocation("", None), value, is_check, of_contents, branch)
        )


def reading_frame() -> FrameType:
    """The frame whose code asked for the value, from within a torch function mode."""
    plumbing = ("torch.overrides", "torch._tensor", __name__, f"{__package__}.program")
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next(frame for frame in frames if frame.f_globals.get("__name__") not in plumbing)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@lru_cache(maxsize=32)
def _check_lines(source: str) -> set[int]:
    """The lines of a file's asserts, and of the `if` statements that only raise or report."""
    lines: set[int] = set()
    try:
        statements = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return lines
    for node in statements:
        if isinstance(node, ast.Assert):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
        elif isinstance(node, ast.If) and _is_guard(node):
            lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return lines


def _is_guard(branch: ast.If) -> bool:
    sides = (branch.body, branch.orelse)
    raises = any(side and isinstance(side[-1], ast.Raise) for side in sides)
    return raises or all(map(_is_report, branch.body + branch.orelse))


def _is_report(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.Expr) or not isinstance(statement.value, ast.Call):
        return False
    return ast.unparse(statement.value.func).rpartition(".")[2] in _REPORTS
