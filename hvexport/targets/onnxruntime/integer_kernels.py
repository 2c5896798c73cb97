"""Lowers INT8 layers to ONNX Runtime's integer operators.

Q/DQ is not used, because ONNX Runtime would run a Q/DQ layer with a float output in float.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attributes, replace
from hvexport.graph.layers import Layer, layers
from hvexport.quantize.plan import Integers
from hvexport.targets.onnxruntime.fused_kernels import DOMAIN


def insert_integer_kernels(model: ir.Model, integers: Mapping[str, Integers]) -> None:
    for layer in [layer for layer in layers(model.graph) if layer.key in integers]:
        found = integers[layer.key]
        if not layer.is_conv:
            replace(layer.output, _matmul(layer, found))
        elif found.output is not None:
            replace(layer.output, _conv(layer, found))


def _declared(value: ir.Value, like: ir.Value, dtype: ir.DataType, perm: list[int]) -> ir.Value:
    """Sets the type and shape of `value`, which ONNX cannot infer for these operators."""
    value.dtype = dtype
    if like.shape is not None:
        value.shape = ir.Shape([like.shape[axis] for axis in perm]) if perm else like.shape
    return value


def _matmul(layer: Layer, found: Integers) -> ir.Value:
    emit, (weights, steps), (step, zero) = (
        Emitter(layer.node),
        found.weights(layer),
        found.input.levels,
    )
    source = emit("QuantizeLinear", layer.input, step, zero)
    inputs = [source, weights.T, step, steps, zero, None, layer.bias]
    result = emit("MatMulIntegerToFloat", *inputs, domain=DOMAIN)
    return _declared(result, layer.output, ir.DataType.FLOAT, [])


def _conv(layer: Layer, found: Integers) -> ir.Value:
    emit, (weights, steps) = Emitter(layer.node), found.weights(layer)
    input_levels, output_levels = found.input.levels, found.output_range(layer).levels
    source = emit(
        "Transpose", emit("QuantizeLinear", layer.input, *input_levels), perm=[0, 2, 3, 1]
    )
    bias = np.rint(layer.bias.astype(np.float64) / steps / input_levels[0]).clip(-(2**30), 2**30)
    inputs = [
        source,
        *input_levels,
        weights,
        steps,
        np.int8(0),
        *output_levels,
        bias.astype(np.int32),
    ]
    result = emit("QLinearConv", *inputs, domain=DOMAIN, channels_last=1, **attributes(layer.node))
    _declared(result, layer.output, ir.DataType.UINT8, [0, 2, 3, 1])
    return emit("Transpose", emit("DequantizeLinear", result, *output_levels), perm=[0, 3, 1, 2])
