"""Every private name of PyTorch's tracer and exporter that hvexport uses.

These may change in any release, which is why PyTorch's version has an upper bound. Check this
file first when raising that bound.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import onnx_ir as ir
import sympy
import torch
from torch._ops import OpOverload
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import ExportedProgram
from torch.fx import config as fx_config
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.symbolic_shapes import (
    free_unbacked_symbols,
    has_free_symbols,
    statically_known_true,
)
from torch.onnx._internal.exporter import _core, _tensors
from torch.onnx._internal.exporter._core import torch_dtype_to_onnx_dtype
from torch.onnx._internal.exporter._errors import ConversionError, DispatchError
from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
from torch.onnx._internal.exporter._fx_passes import (
    insert_type_promotion_nodes,
    remove_assertion_nodes,
)
from torch.onnx._internal.exporter._registration import OnnxDecompMeta, ONNXRegistry
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "ConversionError", "DispatchError", "ONNXRegistry", "OpOverload", "free_unbacked_symbols",
    "has_free_symbols", "insert_type_promotion_nodes", "remove_assertion_nodes",
    "set_onnx_exporting_flag", "statically_known_true", "torch_dtype_to_onnx_dtype",
]  # fmt: skip

VALUE_READ_ERRORS = (symbolic_shapes.GuardOnDataDependentSymNode, DataDependentOutputException)
"""What `torch.export` raises when Python reads a tensor's value."""


def schema_of(operator: Any) -> Any:
    """An ATen operator's signature, or None for any other callable."""
    return getattr(operator, "_schema", None)


def overload_name(operator: Any) -> str:
    return str(operator._overloadname)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def unsimplified(size: Any) -> sympy.Expr:
    """A symbolic size, before the trace's assumptions replace any of its symbols."""
    return size.node._expr


def compile_condition(claim: sympy.Basic) -> Callable[[dict[str, int]], bool]:
    """A condition on sizes as a function of its symbols' values, far faster than SymPy."""
    code = compile(PythonPrinter().doprint(claim), "<condition>", "eval")
    functions = dict(symbolic_shapes.SYMPY_INTERP)
    return lambda values: bool(eval(code, functions, values))


def decompose(program: ExportedProgram, registry: ONNXRegistry) -> ExportedProgram:
    return _core._prepare_exported_program_for_export(program, registry=registry)


def program_to_onnx(program: ExportedProgram, registry: ONNXRegistry) -> ir.Model:
    model: ir.Model = _core._exported_program_to_onnx_program(program, registry=registry).model
    return model


def register_translation(
    registry: ONNXRegistry, operator: Any, function: Callable[..., Any]
) -> None:
    entry = OnnxDecompMeta(function, operator, None, is_custom=True, skip_signature_inference=True)
    registry._register(operator, entry)


def add_traced_node(
    opset: Any, make: Callable[[list[ir.Value]], ir.Node], outputs: int
) -> list[ir.Value]:
    """Adds a node to the graph that is being translated, and returns its outputs.

    Stock translations that read these outputs use Python's operators on them.
    """
    values: list[ir.Value] = [_tensors.SymbolicTensor(opset) for _ in range(outputs)]
    assert _core.current_tracer is not None
    _core.current_tracer.nodes.append(make(values))
    return values


@contextmanager
def traced_views(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> Iterator[None]:
    """Replaces the rule that gives a traced view its sizes and strides by `wrap(rule)`."""
    table, aten = fake_impls.op_implementations_dict, torch.ops.aten
    views = (aten.view.default, aten._unsafe_view.default)
    with patch.dict(table, {view: wrap(table[view]) for view in views if view in table}):
        yield


@contextmanager
def without_stack_traces() -> Iterator[None]:
    """Stack traces slow tracing down. Older releases of PyTorch cannot switch them off."""
    if not hasattr(fx_config, "do_not_emit_stack_traces"):
        yield
        return
    before, fx_config.do_not_emit_stack_traces = fx_config.do_not_emit_stack_traces, True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before


def silence_torchscript_exporter() -> None:
    torch._C._jit_set_onnx_log_enabled(False)
