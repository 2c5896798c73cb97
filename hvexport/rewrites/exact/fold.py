"""Decomposes Col2Im (PyTorch's `fold`), which TensorRT lacks, into a transpose and per-axis sums.

Windows that tile the feature map need only the transpose. Non-constant sizes are left alone.
"""

import math

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, constant, nodes, operands, replace
from hvexport.rewrites.exact import axes


def decompose_folds(model: ir.Model) -> int:
    return sum(_decompose(node) for node in nodes(model.graph, "Col2Im"))


def _decompose(node: ir.Node) -> bool:
    x, image, block = operands(node)
    sizes, kernels, columns = constant(image), constant(block), axes.static_sizes(x, 1)
    if sizes is None or kernels is None or columns is None or x.dtype != ir.DataType.FLOAT:
        return False
    rank = len(sizes)
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * rank)
    tables = []
    for i, (size, kernel) in enumerate(zip(sizes.tolist(), kernels.tolist(), strict=True)):
        room = size + pads[i] + pads[i + rank] - (kernel - 1) * dilations[i] - 1
        count = room // strides[i] + 1
        tables.append(axes.window_table(size, count, kernel, strides[i], pads[i], dilations[i])[0])

    emit, channels = Emitter(node), columns[0] // math.prod(kernels.tolist())
    x = emit("Reshape", x, [-1, channels, *kernels, *(len(table) for table in tables)])
    paired = [axis for i in range(rank) for axis in (2 + rank + i, 2 + i)]
    x = emit("Transpose", x, perm=[0, 1, *paired])
    x = emit("Reshape", x, [-1, channels, *(table.size for table in tables)])
    for axis, (size, table) in enumerate(zip(sizes, tables, strict=True), -rank):
        x = axes.resample(emit, x, axis, (np.arange(size)[:, None] == table.ravel()).astype(float))
    replace(node.outputs[0], x)
    return True
