"""Replaces a Resize that targets interpret differently with constant weights along each axis.

The weights come from resizing an identity matrix in ONNX Runtime, the reference for ONNX files. The
common modes (see `_is_ordinary`) and resizes of unknown size are left alone. A Resize that keeps
every size is removed.
"""

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    attributes,
    constant,
    nodes,
    operand,
    operands,
    replace,
)
from hvexport.rewrites.exact import axes
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tensor_spec import Array


def decompose_resizes(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "Resize"):
        x, spans = operands(node)[0], _spans(node)
        if spans is None or x.dtype != ir.DataType.FLOAT or (spans and _is_ordinary(node, spans)):
            continue
        emit, result = Emitter(node), x
        for axis, span in spans.items():
            result = axes.resample(emit, result, axis, axis_weights(model, node, *span))
        replace(node.outputs[0], result)
        changes += 1
    return changes


Span = tuple[int, int, float | None]  # size before, size after, and the scale if one was given


def _spans(node: ir.Node) -> dict[int, Span] | None:
    before, after = operands(node)[0].shape, node.outputs[0].shape
    cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    stretching = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
    if before is None or after is None or cropping or not stretching:
        return None
    rank, scales = len(before), {}
    if operand(node, 3) is None:
        given = constant(operand(node, 2))
        if given is None:
            return None
        named = attribute(node, "axes", range(rank))
        scales = {axis % rank: float(scale) for axis, scale in zip(named, given, strict=True)}
    spans: dict[int, Span] = {}
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        if isinstance(old, int) and isinstance(new, int):
            if old != new or scales.get(axis, 1) != 1:
                spans[axis - rank] = (old, new, scales.get(axis))
        elif axis > 0 or scales.get(axis, 1) != 1:
            return None
    return spans


def _is_ordinary(node: ir.Node, spans: dict[int, Span]) -> bool:
    """Whether all targets agree on this Resize.

    They do on the last two of four axes, for nearest-neighbour by an integer factor and for
    standard linear or cubic interpolation.
    """
    shape = node.outputs[0].shape
    if shape is None or len(shape) != 4 or min(spans) < -2 or "axes" in node.attributes:
        return False
    if attribute(node, "antialias") or attribute(node, "exclude_outside"):
        return False
    if any(scale is not None and old * scale != new for old, new, scale in spans.values()):
        return False
    coordinates = attribute(node, "coordinate_transformation_mode", "half_pixel")
    if attribute(node, "mode", "nearest") == "nearest":
        whole = all(new % old == 0 for old, new, _ in spans.values())
        return whole and (coordinates, attribute(node, "nearest_mode")) == ("asymmetric", "floor")
    return coordinates in ("half_pixel", "align_corners")


def axis_weights(model: ir.Model, node: ir.Node, old: int, new: int, scale: float | None) -> Array:
    x = ir.val("x", ir.DataType.FLOAT, (1, old, 1, old))
    settings = {name: value for name, value in attributes(node).items() if name != "axes"}
    target = np.array([1, old, 1, new]) if scale is None else np.array([1, 1, 1, scale], np.float32)
    amount = ir.val("amount", const_value=ir.tensor(target, name="amount"))
    inputs = [x, None, None, amount] if scale is None else [x, None, amount]
    probe = ir.node("Resize", inputs, settings, outputs=[ir.val("y", ir.DataType.FLOAT)])
    opsets = {"": model.opset_imports[""]}
    graph = ir.Graph([x], probe.outputs, nodes=[probe], initializers=[amount], opset_imports=opsets)
    graph.name = "probe"
    proto = ir.to_proto(ir.Model(graph, ir_version=model.ir_version))
    session = open_session("onnxruntime", proto.SerializeToString(), threads=1)
    identity = np.eye(old, dtype=np.float32).reshape(1, old, 1, old)
    return session.run({"x": identity})["y"].reshape(old, new).T
