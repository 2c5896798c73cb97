"""Runs `torch.export`, noting where each operator was called and what the trace assumed."""

import contextlib
import io
import logging
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch import nn
from torch.export import Dim, ExportedProgram
from torch.fx.traceback import annotate, preserve_node_meta
from torch.overrides import TorchFunctionMode

from hvexport.capture.locations import SourceLocation, describe_frame, location_in, module_paths
from hvexport.capture.symbolic import simplify_call
from hvexport.capture.torch_internals import (
    compile_condition,
    set_onnx_exporting_flag,
    without_stack_traces,
)
from hvexport.capture.value_reads import READS, Line, reading_frame
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tensor_spec import Array
from hvexport.sources.module_state import attributes_restored
from hvexport.sources.source import Source

LOCATION = "hvexport.location"  # the key of a traced node's SourceLocation in its custom metadata
WRAPPED = "model"  # what the wrapper puts before each parameter's name
_PROGRESS_SECONDS = 3
_MOST_MINUTES = 10  # with a dynamic size, symbolic expressions can grow without bound

Axes = Mapping[str, Mapping[int, str]]  # input -> dynamic axis -> batch, height or width


@dataclass(frozen=True)
class Condition:
    """Something that the trace assumed of the dynamic sizes."""

    claim: sympy.Basic
    symbols: Mapping[sympy.Symbol, str]
    where: str
    in_python: bool  # made by the model's own `if` or `int()`, not within an operator

    @property
    def axes(self) -> set[str]:
        return {self.symbols[symbol] for symbol in self.claim.free_symbols}

    def holds(self, sizes: Mapping[str, int]) -> bool:
        values = {str(symbol): sizes[name] for symbol, name in self.symbols.items()}
        try:
            return self._compiled(values)
        except ZeroDivisionError, ValueError:
            return False

    @cached_property
    def _compiled(self) -> Callable[[dict[str, int]], bool]:
        """Hundreds of conditions are tried at thousands of sizes, which SymPy is too slow for."""
        return compile_condition(self.claim)


@dataclass(frozen=True)
class Program:
    exported: ExportedProgram
    symbols: dict[sympy.Symbol, str]
    conditions: list[Condition]
    frozen: dict[str, str]  # a dynamic size that the trace made constant -> where it did so
    notes: list[str] = field(default_factory=list)


class _Watcher(TorchFunctionMode):
    """Records the source location of each operator and each guard.

    This is cheaper and finer than PyTorch's stack traces, which keep only frames named `forward`.
    """

    def __init__(self, model: nn.Module, checks: Mapping[Line, Any]) -> None:
        super().__init__()
        self.checks, self.shown = checks, time.monotonic()
        self.paths = module_paths(model)
        self.guards: list[Any] = []
        self.deadline = time.process_time() + 60 * _MOST_MINUTES
        self.sizes: dict[str, Any] = {}
        self.guard_locations: dict[int, SourceLocation] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Dynamo traces the branches of torch.cond, and cannot trace a walk up the stack.
        if torch.compiler.is_dynamo_compiling() or getattr(func, "__name__", "") in ("size", "dim"):
            return func(*args, **kwargs or {})
        if self.checks and getattr(func, "__name__", "") in READS:
            frame = reading_frame()
            if (line := (frame.f_code, frame.f_lasti)) in self.checks:
                return self.checks[line]
        location = location_in(traceback.walk_stack(sys._getframe()), self.paths) or SourceLocation(
            "", None
        )
        self._show_progress(location)
        if len(self.sizes) > 1 and time.process_time() > self.deadline:
            raise InputError(
                f"the size cannot be dynamic: tracing had reached only {location} after "
                f"{_MOST_MINUTES} minutes. Leave out --dynamic-size, and export once for each size"
            )
        known = len(self.guards)
        with annotate({LOCATION: location}):
            if len(self.sizes) > 1:  # more than the batch
                func, args, kwargs = simplify_call(
                    (func, args, kwargs or {}), [*self.sizes.values()]
                )
            result = func(*args, **kwargs or {})
        self.guard_locations.update(dict.fromkeys(range(known, len(self.guards)), location))
        return result

    def _show_progress(self, location: SourceLocation) -> None:
        if time.monotonic() - self.shown > _PROGRESS_SECONDS:
            self.shown, disabled = time.monotonic(), logging.root.manager.disable
            logging.disable(logging.NOTSET)  # `quiet` has switched all logging off
            log.info("tracing %s", location)
            logging.disable(disabled)


def export(
    source: Source, feeds: Mapping[str, Array], axes: Axes, checks: Mapping[Line, Any]
) -> Program:
    """`checks` maps each assert on a tensor's values to the value that it read in an eager run."""
    module, forward = source.traceable()
    watcher = _Watcher(module, checks)
    symbols: dict[sympy.Symbol, str] = {}

    class Wrapper(nn.Module):
        def forward(self, tensors: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
            for name, named in axes.items():
                for axis, meaning in named.items():
                    size: Any = tensors[name].shape[axis]
                    if not isinstance(size, int):
                        symbols[size.node.expr] = meaning
                        watcher.sizes.setdefault(meaning, size)
                        watcher.guards = size.node.shape_env.guards
            with attributes_restored(module), preserve_node_meta(), watcher:
                results = forward(list(tensors.values()))
            # Verification checks the guards. PyTorch would try to solve them, and may fail.
            pending, watcher.guards = watcher.guards, list(watcher.guards)
            pending.clear()
            return tuple(results.values())

    wrapper = Wrapper()
    wrapper.add_module(WRAPPED, module)
    tensors = {name: torch.tensor(array) for name, array in feeds.items()}
    free = {name: dict.fromkeys(axes.get(name, ()), Dim.AUTO) or None for name in feeds}
    with torch.no_grad():
        exported = set_onnx_exporting_flag(torch.export.export)(
            wrapper, (tensors,), dynamic_shapes=(free,) if axes else None, strict=False
        )
    conditions = _conditions(watcher, symbols)
    return Program(exported, symbols, conditions, _frozen(exported, feeds, axes, conditions))


def _conditions(watcher: _Watcher, symbols: Mapping[sympy.Symbol, str]) -> list[Condition]:
    conditions: dict[sympy.Basic, Condition] = {}
    for number, guard in enumerate(watcher.guards):
        if guard.expr.free_symbols <= symbols.keys() and guard.expr not in conditions:
            location = watcher.guard_locations.get(number)
            where = str(location) if location else describe_frame(guard.sloc.framework_loc)
            conditions[guard.expr] = Condition(guard.expr, symbols, where, location is None)
    return list(conditions.values())


def _frozen(
    exported: ExportedProgram, feeds: Mapping[str, Array], axes: Axes, conditions: list[Condition]
) -> dict[str, str]:
    given = exported.graph_signature.user_inputs
    shapes = [node.meta["val"].shape for node in exported.graph.nodes if node.name in given]
    sizes = {
        (name, axis, meaning): shape[axis]
        for name, shape in zip(feeds, shapes, strict=True)
        for axis, meaning in axes.get(name, {}).items()
    }
    traced = {meaning: feeds[name].shape[axis] for name, axis, meaning in sizes}
    frozen = {}
    for (_, _, meaning), size in sizes.items():
        if isinstance(size, int) or size.node.expr.is_number:
            others = [{**traced, meaning: traced[meaning] * factor} for factor in (2, 7)]
            causes = (c.where for c in conditions if not any(map(c.holds, others)))
            frozen[meaning] = next(causes, "the model")
    return frozen


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """PyTorch warns about its own internals, and prints a whole graph when a trace fails."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            without_stack_traces(),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
