"""Writes Linears as 1x1 convolutions.

    tokens -> MatMul -> Add    ->    tokens -> Transpose -> Conv -> Transpose

Without VNNI, OpenVINO's INT8 MatMul repacks its weights in every run and applies its bias and
activation in a second pass. Its INT8 convolution does neither, and works on channels-last data, so
the Transposes cost nothing.
"""

from collections.abc import Collection
from math import prod

import onnx_ir as ir

from hvexport.graph.edit import KEY, Emitter, replace
from hvexport.graph.layers import layers
from hvexport.graph.shapes import BATCH, dims, known_dims, reshape, shaped


def linears_by_convolution(model: ir.Model, keys: Collection[str]) -> int:
    found = [
        layer
        for layer in layers(model.graph)
        if layer.key in keys and not layer.is_conv and dims(layer.input) is not None
    ]
    for layer in found:
        emit, output, (outputs, inputs) = Emitter(layer.node), layer.output, layer.weight.shape
        rows = prod(known_dims(layer.input)) // inputs
        batch = 1 if rows % BATCH else BATCH
        grid = [batch, 1, rows // batch]
        pixels = reshape(emit, layer.input, [*grid, inputs])
        planes = emit("Transpose", pixels, perm=[0, 3, 1, 2])
        shaped(planes, [grid[0], inputs, *grid[1:]], output)
        conv = emit.node("Conv", [planes, layer.weight[:, :, None, None], layer.bias])
        conv.metadata_props[KEY] = layer.key
        shaped(conv.outputs[0], [grid[0], outputs, *grid[1:]], output)
        tokens = shaped(
            emit("Transpose", conv.outputs[0], perm=[0, 2, 3, 1]), [*grid, outputs], output
        )
        replace(output, reshape(emit, tokens, known_dims(output)))
    return len(found)
