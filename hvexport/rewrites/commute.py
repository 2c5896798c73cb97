"""Swaps a pointwise layer with an upsampling or average, so that it runs on the smaller tensor.

1. upsample -> 1x1 Conv                      1x1 Conv -> upsample
2. 1x1 Conv or Linear -> pool or mean        pool or mean -> the layer

Both are exact because the weights of an average sum to one. That fails for the bias when a pool
counts its zero padding or a resize fills from outside the feature map, so those are left alone.
"""

from math import prod

import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    attributes,
    constant,
    operand,
    operands,
    producer,
    replace,
    sole_consumer,
)
from hvexport.graph.layers import Layer, layers
from hvexport.graph.shapes import dims, known_dims


def commute_layers(model: ir.Model) -> int:
    return sum(
        _before_upsampling(layer) or _after_average(layer)
        for layer in layers(model.graph)
        if dims(layer.input) and dims(layer.output) and _is_pointwise(layer)
    )


def _is_pointwise(layer: Layer) -> bool:
    return layer.is_matrix_product and not layer.is_strided


def _before_upsampling(layer: Layer) -> bool:
    resize = producer(layer.input, "Resize")
    if resize is None or not layer.is_conv or not sole_consumer(layer.input):
        return False
    small, large, wanted = dims(resize.inputs[0]), known_dims(layer.input), known_dims(layer.output)
    crops = attribute(resize, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if small is None or small[:2] != large[:2] or prod(small) >= prod(large) or crops:
        return False
    if wanted[1] > large[1] or "axes" in resize.attributes:
        return False
    arguments: list[object] = list(resize.inputs[1:])
    if operand(resize, 3) is not None:
        if (sizes := constant(resize.inputs[3])) is None:
            return False
        arguments[2] = [sizes[0], wanted[1], *sizes[2:]]
    emit = Emitter(layer.node)
    early = layer.copy(emit, operands(resize)[0], layer.weight, layer.bias)
    replace(layer.output, emit("Resize", early, *arguments, **attributes(resize)))
    return True


def _after_average(layer: Layer) -> bool:
    pool = sole_consumer(layer.output, "AveragePool", "GlobalAveragePool", "ReduceMean")
    if pool is None or dims(pool.outputs[0]) is None:
        return False
    rank = len(known_dims(layer.output))
    if pool.op_type == "ReduceMean":
        axes = constant(operand(pool, 1))
        if axes is None or not axes.size or layer.channel_axis % rank in axes % rank:
            return False
        if layer.is_conv and not attribute(pool, "keepdims", 1):
            return False
    elif not layer.is_conv or (
        attribute(pool, "count_include_pad") and any(attribute(pool, "pads", []))
    ):
        return False
    emit = Emitter(pool)
    pooled = emit(pool.op_type, layer.input, *pool.inputs[1:], **attributes(pool))
    replace(pool.outputs[0], layer.copy(Emitter(pool), pooled, layer.weight, layer.bias))
    return True
