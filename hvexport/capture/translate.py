"""From a traced PyTorch program to an ONNX graph whose nodes know their module and line."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir.passes import common
from onnxscript import optimizer, version_converter
from torch.export import ExportedProgram

from hvexport.capture import functional
from hvexport.capture.aten import TRANSLATIONS, Call
from hvexport.capture.aten.call import Translation
from hvexport.capture.locations import SourceLocation
from hvexport.capture.masked_writes import drop_empty_writes, select_masked_writes
from hvexport.capture.program import LOCATION, WRAPPED
from hvexport.capture.torch_internals import (
    ConversionError,
    DispatchError,
    ONNXRegistry,
    decompose,
    program_to_onnx,
    register_translation,
    schema_of,
)
from hvexport.graph.edit import attribute, constant, prune
from hvexport.graph.files import LINE
from hvexport.runtime.errors import InputError


class UntraceableError(InputError):
    """The model runs, but `torch.export` or the translation to ONNX cannot follow it."""


def translate(program: ExportedProgram, opset: int, symbols: Mapping[Any, str]) -> ir.Model:
    """`symbols` names the dynamic sizes of the inputs."""
    registry, model = _registry(), None
    drop_empty_writes(program)
    select_masked_writes(program)
    functional.promote_where_operands(program)
    if functional.prepare_directly(program, registry):
        with suppress(InputError):  # if this fails, the decomposed program may still translate
            model = _translate(program, opset)
    if model is None:
        program = decompose(program, registry)
        model = _translate(program, opset)
    _name_sizes(model, program, symbols)
    version_converter.convert_version(model, opset)
    model = model.clone()  # plain values, without the exporter's overloaded operators
    _drop_unused(model)
    for name, weight in list(model.graph.initializers.items()):
        weight.name = name.removeprefix(f"{WRAPPED}.")
        _store_transposed(weight)
    return model


def fold_small_constants(model: ir.Model, infer: bool = False) -> None:
    """Folds constants early, since the exact rewrites need constant operands."""
    optimizer.fold_constants(model, onnx_shape_inference=infer)
    _drop_unused(model)
    common.NameFixPass()(model)


def _drop_unused(model: ir.Model) -> None:
    common.RemoveUnusedNodesPass()(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)


@cache
def _registry() -> ONNXRegistry:
    registry = ONNXRegistry.from_torchlib()
    for target, translation in TRANSLATIONS.items():
        stock = [meta for meta in registry.get_decomps(target) if not meta.is_complex]
        function = _with_fallback(translation, stock[0].onnx_function if stock else None)
        register_translation(registry, target, function)
    return registry


def _with_fallback(translation: Translation, stock: Callable[..., Any] | None) -> Translation:
    def function(*args: Any, call: Call, **kwargs: Any) -> Any:
        rest = schema_of(call.target).arguments[len(args) :]
        result = translation(call, *args, *(kwargs.get(a.name, a.default_value) for a in rest))
        if result is not None:
            return result
        if stock is None:
            raise NotImplementedError("it has no ONNX translation with these arguments")
        return stock(*args, **kwargs)

    return function


def _translate(program: ExportedProgram, opset: int) -> ir.Model:
    ours = {
        node: node.kwargs
        for module in program.graph_module.modules()
        for node in module.graph.nodes
        if node.target in TRANSLATIONS and not any(map(_is_complex, node.all_input_nodes))
    }
    for node, kwargs in ours.items():
        node.kwargs = {**kwargs, "call": Call(node, opset)}
    try:
        model = program_to_onnx(program, _registry())
    except ConversionError as error:
        raise _refusal(error) from error
    finally:
        for node, kwargs in ours.items():
            node.kwargs = kwargs

    origins = {node: _origin(node.meta["node"]) for node in model.graph if "node" in node.meta}
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *model.graph.outputs):
        value.metadata_props.clear()
    for number, made in enumerate(model.graph):
        location = origins.get(made, SourceLocation("", None))
        made.meta.clear()
        made.name = f"{location.module}/{made.op_type}_{number}"
        if location.line:
            made.metadata_props[LINE] = location.line
    return model


def _is_complex(node: torch.fx.Node) -> bool:
    """The exporter stores complex tensors as pairs of floats, and translates them itself."""
    return isinstance(value := node.meta.get("val"), torch.Tensor) and value.is_complex()


def _origin(node: torch.fx.Node) -> SourceLocation:
    """A node that a pass inserted gets the source location of its first consumer."""
    while LOCATION not in node.meta.get("custom", {}):
        if not node.users:
            return SourceLocation("", None)
        node = next(iter(node.users))
    location: SourceLocation = node.meta["custom"][LOCATION]
    return location


def _refusal(error: ConversionError) -> InputError:
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    assert trace is not None
    node = trace.tb_frame.f_locals["node"]  # the error names the node only in its text
    root: BaseException = error
    while root.__cause__ is not None:
        root = root.__cause__
    missing = isinstance(root, DispatchError)
    cause = "ONNX has no such operator" if missing else str(root).split("\n")[0][:300]
    return UntraceableError(
        f"stage capture: cannot export {node.target} in {_origin(node)}: {cause}. "
        "Write that line with other operators"
    )


def _name_sizes(model: ir.Model, program: ExportedProgram, symbols: Mapping[Any, str]) -> None:
    """Names dynamic sizes `batch`, `K*batch`, `height` or `width`, and any other `size_N`."""
    names: dict[str, int | str] = {}
    for node in program.graph.nodes if symbols else ():
        held = node.meta.get("val")
        for tensor in held if isinstance(held, Sequence) else [held]:
            for size in getattr(tensor, "shape", ()):
                if not isinstance(size, int) and str(size.node) not in names:
                    name = _size_name(size.node.expr, symbols)
                    names[str(size.node)] = f"size_{len(names)}" if name is None else name
    made = (value for node in model.graph for value in node.outputs)
    for value in (*model.graph.inputs, *made):
        if value.shape is not None and not value.shape.is_static():
            dims = [n if isinstance(n, int) else names.get(n.value or "") for n in value.shape]
            value.shape = ir.Shape(dims)


def _size_name(size: sympy.Expr, symbols: Mapping[Any, str]) -> int | str | None:
    if size in symbols:
        return symbols[size]
    if any(symbols.get(symbol) != "batch" for symbol in size.free_symbols):
        return None
    batches = (2, 3, 5, 101)
    found = [
        int(size.xreplace(dict.fromkeys(size.free_symbols, sympy.Integer(n)))) for n in batches
    ]
    factor = found[0] // batches[0]
    if found == [factor * n for n in batches]:
        return "batch" if factor == 1 else f"{factor}*batch"
    return found[0] if not size.free_symbols else None


def _store_transposed(weight: ir.Value) -> None:
    """Stores a Linear's weight as MatMul reads it, so that folding does not lose its name."""
    readers = [use.node for use in weight.uses()]
    if not readers or any(
        n.op_type != "Transpose" or n.outputs[0].is_graph_output() for n in readers
    ):
        return
    array = constant(weight)
    if array is None or any(list(attribute(node, "perm", ())) != [1, 0] for node in readers):
        return
    weight.const_value = ir.tensor(array.T, name=weight.name)  # a view of the module's own
    weight.shape = ir.Shape(array.T.shape)
    for node in readers:
        node.outputs[0].replace_all_uses_with(weight)
        prune(node)
