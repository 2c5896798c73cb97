"""Counts the kernels of TensorRT-RTX engines, from hvexport's lowering and from the stock export.

python benchmarks/engines.py [--all] [MODEL...]

The models are untrained, at batch 1. `--all` takes every reference model. The stock export is
torch.onnx.export's, converted to FP16. For INT8, both have Q/DQ on the inputs and weights of every
Linear and of every convolution that has one group, so nothing is calibrated.
"""

import argparse
import sys

import numpy as np
import onnx_ir as ir
import torch
from cases import markdown

from hvexport.export.portable import make_portable
from hvexport.graph.attention import find_attentions
from hvexport.graph.edit import Emitter, attribute, constant, nodes, quantize_and_back
from hvexport.graph.files import file_bytes
from hvexport.graph.layers import layers
from hvexport.graph.shapes import infer_shapes
from hvexport.options.model import ModelOptions
from hvexport.quantize.half import LIMITS, to_half
from hvexport.quantize.plan import Integers, RoundedLayer
from hvexport.quantize.ranges import Range
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.sources.opening import open_model
from hvexport.targets.registry import TARGETS
from hvexport.targets.tensorrt.kernel_plan import count_kernels
from hvexport.targets.tensorrt.norms import expand_marked_norms
from hvexport.zoo.catalog import CATALOG

SWIN = "timm:swin_tiny_patch4_window7_224"
HEADLINE = ["mixformer-b1", "transcnn-small", "hat-net-tiny", SWIN]
TARGET = TARGETS["tensorrt"]
INPUT_RANGE = Range(-6.0, 6.0)  # arbitrary, since only the kernels are counted


def stock_export(source):
    example = torch.randn(*source.inputs[0].shape)
    model = torch.onnx.export(source.module, (example,), verbose=False).model
    model = ir.from_proto(ir.to_proto(model))
    infer_shapes(model)
    return model


def rounded(weight, axis):
    """The weight in INT8, and its step for each output channel."""
    others = tuple(own for own in range(weight.ndim) if own != axis)
    steps = np.abs(weight).max(others, keepdims=True).clip(min=1e-2) / 127
    return np.rint(weight / steps).astype(np.int8), steps.ravel()


def stock_graph(exported, precision):
    model = exported.clone()
    for node in nodes(model.graph, "Conv", "Gemm", "MatMul"):
        weight = constant(node.inputs[1])
        if precision != "int8" or weight is None or attribute(node, "group", 1) > 1:
            continue
        axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else weight.ndim - 1
        emit, (whole, steps) = Emitter(node), rounded(weight, axis)
        levels, zeros = (INPUT_RANGE.high / 127, np.int8(0)), np.zeros(steps.size, np.int8)
        node.replace_input_with(0, quantize_and_back(emit, node.inputs[0], levels))
        node.replace_input_with(1, emit("DequantizeLinear", whole, steps, zeros, axis=axis))
    tidy(model)
    return model


def lowered_graph(portable, precision):
    model = portable.clone()
    integers = {
        layer.key: Integers(INPUT_RANGE, None, RoundedLayer(*rounded(layer.weight, 0), layer.bias))
        for layer in layers(model.graph)
        if precision == "int8" and layer.groups == 1
    }
    TARGET.lower(model, TARGET.default_config(precision), integers)
    return model


def counts(model):
    infer_shapes(model)
    to_half(model, {}, LIMITS[0])
    expand_marked_norms(model)
    engine = build_engine(file_bytes(model), EngineOptions(compute_capabilities=["8.6"]))
    found = count_kernels(engine, len(find_attentions(model.graph)))
    return found or sys.exit("this engine holds no kernel plan: use TensorRT-RTX")


def rows(name):
    with open_model(name, ModelOptions(untrained=True)) as source:
        portable = make_portable(source, runtimes=["onnxruntime"]).model
        exported = stock_export(source)
    for precision in ("fp16", "int8"):
        stock = counts(stock_graph(exported, precision))
        ours = counts(lowered_graph(portable, precision))
        cells = [name, precision.upper(), str(stock.kernels), str(ours.kernels)]
        cells.append(f"{ours.kernels / stock.kernels - 1:+.0%}")
        cells += [f"{own.fused_attentions} of {ours.attentions}" for own in (stock, ours)]
        print(*cells, sep=" | ", file=sys.stderr)
        yield cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=HEADLINE)
    parser.add_argument("--all", action="store_true")
    arguments = parser.parse_args()
    headings = ["Model", "Precision", "Stock kernels", "Our kernels", "Change"]
    headings += ["Fused attentions, stock", "Fused attentions, ours"]
    models = [*CATALOG, SWIN] if arguments.all else arguments.models
    print(markdown(headings, [cells for name in models for cells in rows(name)]))
