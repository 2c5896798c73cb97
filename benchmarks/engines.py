"""Counts the kernels of TensorRT-RTX engines, from hvexport's build and from the stock export.

python benchmarks/engines.py [--all] [MODEL...]

The models are untrained, at batch 1. `--all` takes every reference model. The stock export is
torch.onnx.export's, converted to FP16. For INT8 it has Q/DQ on the inputs and weights of every
Linear and of every convolution that is not depthwise.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from cases import markdown

import hvexport
from hvexport.graph.edit import Emitter, attribute, constant, nodes, quantize_and_back
from hvexport.graph.files import file_bytes
from hvexport.graph.shapes import infer_shapes
from hvexport.options.model import ModelOptions
from hvexport.quantize.half import LIMITS, to_half
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.sources.opening import open_model
from hvexport.targets.tensorrt.attention import find_attentions
from hvexport.targets.tensorrt.kernel_plan import count_kernels
from hvexport.zoo.catalog import CATALOG

SWIN = "timm:swin_tiny_patch4_window7_224"
HEADLINE = ["mixformer-b1", "transcnn-small", "hat-net-tiny", SWIN]
PRECISIONS = ["fp16", "int8"]
CAPABILITIES = ["8.6"]


def stock_export(name):
    with open_model(name, ModelOptions(untrained=True)) as source:
        example = torch.randn(*source.inputs[0].shape)
        model = torch.onnx.export(source.module, (example,), verbose=False).model
    model = ir.from_proto(ir.to_proto(model))
    infer_shapes(model)
    return model


def quantize(model):
    """The activations' scale is arbitrary, since only the kernels are counted."""
    for node in nodes(model.graph, "Conv", "Gemm", "MatMul"):
        weight = constant(node.inputs[1])
        if weight is None or attribute(node, "group", 1) > 1:
            continue
        axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else weight.ndim - 1
        others = tuple(own for own in range(weight.ndim) if own != axis)
        steps = np.abs(weight).max(others, keepdims=True).clip(min=1e-2) / 127
        emit, whole = Emitter(node), np.rint(weight / steps).astype(np.int8)
        levels = steps.ravel(), np.zeros(steps.size, np.int8)
        node.replace_input_with(0, quantize_and_back(emit, node.inputs[0], (0.05, np.int8(0))))
        node.replace_input_with(1, emit("DequantizeLinear", whole, *levels, axis=axis))
    tidy(model)
    infer_shapes(model)


def stock_counts(exported, precision):
    model = exported.clone()
    if precision == "int8":
        quantize(model)
    to_half(model, {}, LIMITS[0])
    engine = build_engine(file_bytes(model), EngineOptions(compute_capabilities=CAPABILITIES))
    return count_kernels(engine, len(find_attentions(model.graph)))


def rows(name):
    with tempfile.TemporaryDirectory() as folder:
        built = hvexport.build(
            name,
            Path(folder, "bundle"),
            untrained=True,
            targets="tensorrt",
            precision=PRECISIONS,
            engine={"compute_capabilities": CAPABILITIES},
        )
    counts = {item.precision: item.kernel_counts for item in built.manifest.kept}
    exported = stock_export(name)
    for precision in PRECISIONS:
        stock, ours = stock_counts(exported, precision), counts[precision]
        if stock is None or ours is None:
            sys.exit("these engines hold no kernel plan: use TensorRT-RTX")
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
