"""Turns 1x1 Convs on feature maps of varying size, which the layout leaves alone, into MatMuls.

    Conv 1x1    ->    Transpose -> MatMul -> Add -> Transpose

An integer MatMul writes floats, whereas an integer Conv must round its output to 8 bits too. ONNX
Runtime cancels the Transposes of neighbouring layers when it loads the file.
"""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, replace
from hvexport.graph.layers import layers
from hvexport.graph.shapes import dims


def pointwise_by_matmul(model: ir.Model) -> int:
    found = [
        layer
        for layer in layers(model.graph)
        if layer.is_conv and layer.can_be_matmul and dims(layer.input) is None
    ]
    for layer in found:
        emit = Emitter(layer.node)
        pixels = emit("Transpose", layer.input, perm=[0, 2, 3, 1])
        result = emit("Add", emit("MatMul", pixels, layer.weight[:, :, 0, 0].T), layer.bias)
        replace(layer.output, emit("Transpose", result, perm=[0, 3, 1, 2]))
    return len(found)
