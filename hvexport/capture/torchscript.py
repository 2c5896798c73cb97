"""Tracing with PyTorch's older, TorchScript exporter, for models that `torch.export` refuses.

It runs the model on real tensors, so sizes may depend on the data, as in torchvision's detectors.
But any tensor value that Python reads becomes a constant, so those reads are checked here.
"""

import io
import re
from collections.abc import Iterable

import onnx
import onnx_ir as ir
import torch
from torch import nn

from hvexport.capture.locations import model_file
from hvexport.capture.onnx_file import prepare_graph
from hvexport.capture.program import WRAPPED, Axes
from hvexport.capture.torch_internals import silence_torchscript_exporter
from hvexport.capture.value_reads import Read, ValueReads
from hvexport.graph.files import LINE
from hvexport.runtime.errors import InputError
from hvexport.runtime.tensor_spec import Feeds
from hvexport.sources.module_state import attributes_restored
from hvexport.sources.source import Source
from hvexport.sources.user_errors import is_library

_NEWEST_OPSET = 20
_FRAME = re.compile(r"^(.+)\((\d+)\): (\S+)$", re.MULTILINE)


def trace_with_torchscript(source: Source, feeds: Feeds, axes: Axes) -> tuple[ir.Model, list[Read]]:
    """Raises `InputError` if the model branches in a way that the file cannot reproduce.

    The exporter's own errors pass through.
    """
    module, forward = source.traceable()
    watcher = ValueReads(module)

    class Wrapper(nn.Module):
        def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
            silence_torchscript_exporter()  # or `verbose` prints the whole graph
            with attributes_restored(module), watcher:
                return tuple(forward(tensors).values())

    wrapper, file = Wrapper().eval(), io.BytesIO()
    wrapper.add_module(WRAPPED, module)
    with torch.no_grad():
        torch.onnx.export(
            module if isinstance(module, torch.jit.ScriptModule) else wrapper,
            tuple(map(torch.tensor, feeds.values())),
            file,  # type: ignore[arg-type]
            dynamo=False,
            input_names=list(feeds),
            output_names=list(source.outputs),
            dynamic_axes={name: dict(named) for name, named in axes.items()},
            opset_version=min(source.options.opset, _NEWEST_OPSET),
            do_constant_folding=False,
            verbose=not isinstance(
                module, torch.jit.ScriptModule
            ),  # keeps each node's Python stack
        )
    _refuse_frozen_branches(watcher.reads, axes)
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    if missing := [name for name in feeds if name not in (v.name for v in model.graph.inputs)]:
        raise InputError(f"no output depends on the input {missing[0]}: leave it out")
    for name, weight in list(model.graph.initializers.items()):
        weight.name = name.removeprefix(f"{WRAPPED}.")
    if not watcher.uses_doubles:
        _narrow_doubles(model.graph)
    lines = {node: _line(node.doc_string or "") for node in model.graph}
    for node in model.graph:
        node.name = (node.name or "").removeprefix(f"/{WRAPPED}")
    prepare_graph(model, source, axes, {node: {LINE: line} for node, line in lines.items() if line})
    for value, array in zip(model.graph.outputs, source.run(feeds).values(), strict=True):
        value.shape = ir.Shape([None] * array.ndim) if value.shape is None else value.shape
    return model, watcher.reads


def _refuse_frozen_branches(reads: Iterable[Read], axes: Axes) -> None:
    for read in (read for read in reads if not read.is_check):
        if read.of_contents:
            raise InputError(
                f"stage capture: the model cannot be traced in {read.location}: Python reads a "
                "tensor's value, as in `if`. Write that line with tensor operators alone, such as "
                "torch.where"
            )
        if axes and read.is_users_branch:
            raise InputError(
                f"the shape cannot be dynamic: {read.location} branches on a size, and only "
                "the TorchScript tracer, which keeps one branch, takes this model. Give --batch a "
                "number, and leave out --dynamic-size"
            )


def _narrow_doubles(graph: ir.Graph) -> None:
    """An integer tensor times a Python float is FP32 in PyTorch, but the exporter writes FP64."""
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name == "to" and attribute.value == ir.DataType.DOUBLE:
                node.attributes[name] = ir.AttrInt64(name, ir.DataType.FLOAT)
            elif getattr(attribute.value, "dtype", None) == ir.DataType.DOUBLE:
                narrow = ir.tensor(attribute.value.numpy().astype("float32"))
                node.attributes[name] = ir.AttrTensor(name, narrow)
        for value in (*node.inputs, *node.outputs):
            if value is not None and value.dtype == ir.DataType.DOUBLE:
                value.dtype = ir.DataType.FLOAT


def _line(stack: str) -> str | None:
    """The innermost line of the user's code, or else of a library's, that the wrapper reached."""
    frames = []
    for file, number, _ in _FRAME.findall(stack):
        if file == __file__:
            break
        if name := model_file(file):
            frames.append((is_library(file), f"{name}:{number}"))
    return min(frames, key=lambda frame: frame[0])[1] if frames else None
