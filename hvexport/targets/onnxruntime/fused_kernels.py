"""Inserts ONNX Runtime's fused float operators, which its optimiser does not always find."""

from math import prod

import onnx_ir as ir

from hvexport.graph.edit import (
    Emitter,
    attribute,
    nodes,
    operands,
    producer,
    replace,
)
from hvexport.graph.layers import is_activation_product, layers
from hvexport.graph.ops import silu_of
from hvexport.graph.shapes import dims, one_sample

DOMAIN = "com.microsoft"

# Gemm copies the bias into its output on one thread, which pays only while that output is small.
_LARGEST_GEMM_OUTPUT = 16384


def fuse_silus(model: ir.Model) -> int:
    fused = 0
    for sigmoid in nodes(model.graph, "Sigmoid"):
        if mul := silu_of(operands(sigmoid)[0]):
            silu = Emitter(mul)("QuickGelu", sigmoid.inputs[0], domain=DOMAIN, alpha=1.0)
            replace(mul.outputs[0], silu)
            fused += 1
    return fused


def fuse_small_biases(model: ir.Model) -> int:
    fused = 0
    for layer in layers(model.graph):
        sizes = dims(layer.output) or ()
        small = len(sizes) == 2 and prod(one_sample(sizes)) <= _LARGEST_GEMM_OUTPUT
        if small and layer.output is not layer.node.outputs[0]:
            replace(layer.output, Emitter(layer.node)("Gemm", *layer.node.inputs, layer.bias))
            fused += 1
    return fused


def fuse_product_transposes(model: ir.Model) -> int:
    """Folds Transposes into FusedMatMul, which reads transposed or rows-first operands in place."""
    fused = 0
    for node in nodes(model.graph, "MatMul"):
        ranks = {len(dims(value) or ()) for value in node.inputs}
        if not is_activation_product(node) or ranks != {4}:
            continue
        inputs, flags = [], {}
        for side, value in zip("AB", operands(node), strict=True):
            for flag, perm in ((f"trans{side}", (0, 1, 3, 2)), (f"transBatch{side}", (1, 2, 0, 3))):
                transpose = producer(value, "Transpose")
                if transpose and tuple(attribute(transpose, "perm", ())) == perm:
                    value, flags[flag] = operands(transpose)[0], 1
            inputs.append(value)
        if flags:
            replace(node.outputs[0], Emitter(node)("FusedMatMul", *inputs, domain=DOMAIN, **flags))
            fused += 1
    return fused
