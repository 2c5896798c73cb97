"""Reads an existing ONNX file, and normalises its graph to look like one that we traced."""

from ast import literal_eval
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import version_converter

from hvexport.capture.program import Axes
from hvexport.capture.translate import fold_small_constants
from hvexport.graph.edit import Emitter, nodes, operand, operands
from hvexport.graph.shapes import infer_shapes
from hvexport.runtime.errors import InputError
from hvexport.sources.source import Source


def read_onnx(source: Source, axes: Axes) -> tuple[ir.Model, bool]:
    """The graph, and whether it had a Squeeze that could remove the batch axis."""
    assert source.onnx_path is not None
    model = ir.load(source.onnx_path, format="protobuf")
    ir.external_data.load_to_model(model)
    common.TopologicalSortPass()(model)
    if source.options.keep_outputs:
        model.graph.outputs[:] = [v for v in model.graph.outputs if v.name in source.outputs]
        common.RemoveUnusedNodesPass()(model)
    return model, prepare_graph(model, source, axes, {})


def prepare_graph(
    model: ir.Model, source: Source, axes: Axes, metadata: Mapping[ir.Node, Mapping[str, str]]
) -> bool:
    """Edits another exporter's graph in place. Node metadata is replaced by `metadata`."""
    opset = source.options.opset
    common.RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, 10)
    kept = {node.name: entries for node, entries in metadata.items()}
    version_converter.convert_version(model, opset, fallback=True)
    if (found := model.opset_imports.get("")) != opset:
        raise InputError(
            f"{source.name} has opset {found}, and cannot be converted to {opset}: "
            "export it again, or give an --opset nearer its own"
        )
    entries = [kept.get(node.name, {}) for node in model.graph]
    _name_nodes(model.graph)
    common.ClearMetadataAndDocStringPass()(model)
    for node, own in zip(model.graph, entries, strict=True):
        node.metadata_props.update(own)
    common.NameFixPass()(model)
    _declare_inputs(model.graph, source, axes)
    fold_small_constants(model)
    squeezes = source.options.batch == "dynamic" and _give_squeezes_axes(model)
    common.ShapeInferencePass(strict_mode=False)(model)
    fold_small_constants(model, infer=True)
    return squeezes


def _name_nodes(graph: ir.Graph) -> None:
    """Names each node after its module, which PyTorch's two exporters record differently."""
    for number, node in enumerate(graph):
        module = (node.name or "").rpartition("/")[0].strip("/").replace("/", ".")
        if scopes := node.metadata_props.get("pkg.torch.onnx.name_scopes"):
            module = ["", *literal_eval(scopes)][-2]
        node.name = f"{module}/{node.op_type}_{number}"


def _declare_inputs(graph: ir.Graph, source: Source, axes: Axes) -> None:
    """Names the dynamic axes `batch`, `height` and `width`, and fixes all other sizes."""
    specs = {spec.name: spec for spec in source.inputs}
    for value in graph.inputs:
        name = value.name or ""
        free = axes.get(name, {})
        value.shape = ir.Shape([free.get(i, size) for i, size in enumerate(specs[name].shape)])
    # The file's own symbols may mean anything, and its shapes may be those of one sample.
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    for value in (value for body in graph.subgraphs() for value in body.inputs):
        if value.shape is not None:  # a loop-carried value may change shape
            value.shape = ir.Shape([None] * len(value.shape))


def _give_squeezes_axes(model: ir.Model) -> bool:
    """A Squeeze with no axes would remove a dynamic batch axis whenever it is 1."""
    bare = [node for node in nodes(model.graph, "Squeeze") if operand(node, 1) is None]
    changed = False
    for node in bare:
        infer_shapes(model)
        shape = operands(node)[0].shape
        if shape is not None and (ones := [i for i, size in enumerate(shape) if size == 1]):
            node.resize_inputs(2)
            node.replace_input_with(1, Emitter(node).const(ones))
            changed |= not shape.is_static()
    return changed
