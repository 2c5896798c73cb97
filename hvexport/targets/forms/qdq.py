"""INT8 as QuantizeLinear and DequantizeLinear around float layers, for compilers that fuse them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter
from hvexport.graph.layers import layers
from hvexport.quantize.plan import Integers


def insert_qdq(model: ir.Model, integers: Mapping[str, Integers], signed: bool) -> None:
    """Quantizes the input and the weights of each listed layer. Outputs and biases stay float."""
    for layer in [layer for layer in layers(model.graph) if layer.key in integers]:
        emit, found, node = Emitter(layer.node), integers[layer.key], layer.node
        whole, steps = found.weights(layer)
        levels = (np.float32(found.input.high / 127), np.int8(0)) if signed else found.input.levels
        source = emit("DequantizeLinear", emit("QuantizeLinear", layer.input, *levels), *levels)
        zeros = np.zeros(len(steps), np.int8)
        stored, axis = (whole, 0) if layer.is_conv else (whole.T, 1)
        node.replace_input_with(0, source)
        node.replace_input_with(1, emit("DequantizeLinear", stored, steps, zeros, axis=axis))
