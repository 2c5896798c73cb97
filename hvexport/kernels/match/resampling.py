"""A pool or a resize as one matrix of weights for each axis."""

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import attribute, constant, operand
from hvexport.kernels.match.builder import UnsupportedError
from hvexport.rewrites.exact.resize import axis_weights
from hvexport.runtime.tensor_spec import Array


def resampling_weights(
    model: ir.Model, node: ir.Node, before: tuple[int, ...], after: tuple[int, ...]
) -> dict[int, Array]:
    """For each spatial axis, (new size, old size)."""
    if before[:2] != after[:2] or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        raise UnsupportedError("it changes the channels, or has automatic padding")
    axes = range(2, len(before))
    if node.op_type != "Resize":
        return {axis: _pool_weights(node, axis - 2, before[axis], after[axis]) for axis in axes}
    if (
        attribute(node, "axes")
        or attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    ):
        raise UnsupportedError("it crops, or names its axes")
    scales = None if operand(node, 3) else constant(operand(node, 2))
    return {
        axis: axis_weights(
            model, node, before[axis], after[axis], None if scales is None else float(scales[axis])
        )
        for axis in axes
    }


def _pool_weights(node: ir.Node, axis: int, old: int, new: int) -> Array:
    kernel = attribute(node, "kernel_shape")
    stride, dilation = (
        attribute(node, name, [1] * len(kernel))[axis] for name in ("strides", "dilations")
    )
    start, end = attribute(node, "pads", [0] * 2 * len(kernel))[axis :: len(kernel)]
    taps = np.arange(new)[:, None] * stride + np.arange(kernel[axis]) * dilation - start
    members = (taps[:, :, None] == np.arange(old)).sum(1)
    counted = (taps < old + end) if attribute(node, "count_include_pad", 0) else members
    return np.asarray(members / counted.sum(1, keepdims=True), np.float32)
