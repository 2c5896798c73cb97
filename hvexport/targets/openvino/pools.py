"""Lowers an AveragePool whose windows tile the feature map to a depthwise Conv of equal weights.

The convolution runs at full speed on channels-last data.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, replace
from hvexport.graph.shapes import known_dims
from hvexport.targets.passes.averages import tiles_feature_map


def pool_by_convolution(model: ir.Model) -> int:
    changes = 0
    for node in filter(tiles_feature_map, nodes(model.graph, "AveragePool")):
        channels, kernel = known_dims(node.inputs[0])[1], attribute(node, "kernel_shape")
        weight = np.full((channels, 1, *kernel), 1 / prod(kernel))
        pooled = Emitter(node)("Conv", node.inputs[0], weight, group=channels, strides=kernel)
        replace(node.outputs[0], pooled)
        changes += 1
    return changes
