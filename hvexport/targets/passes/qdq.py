"""Lowers INT8 layers to Q/DQ pairs around float layers, for compilers that fuse them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, quantize_and_back
from hvexport.graph.layers import layers
from hvexport.quantize.plan import Integers
from hvexport.quantize.ranges import Range


def insert_qdq(model: ir.Model, integers: Mapping[str, Integers], signed: bool) -> None:
    """Quantizes the input and the weights of each listed layer. Outputs and biases stay float."""
    for layer in [layer for layer in layers(model.graph) if layer.key in integers]:
        emit, found, node = Emitter(layer.node), integers[layer.key], layer.node
        weights, steps = found.weights(layer)
        levels = _signed(found.input) if signed else _unsigned(found.input)
        source = quantize_and_back(emit, layer.input, levels)
        node.replace_input_with(0, source)
        node.replace_input_with(1, layer.dequantized(emit, weights, steps))


def _signed(span: Range) -> tuple[np.float32, np.int8 | np.uint8]:
    return np.float32(span.high / 127), np.int8(0)


def _unsigned(span: Range) -> tuple[np.float32, np.int8 | np.uint8]:
    """Avoids a zero point of 128, which OpenVINO treats as signed and runs with slower kernels."""
    step, zero = span.levels
    return step, np.uint8(127) if zero == 128 else zero
