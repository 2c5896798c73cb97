"""TensorRT: strongly typed ONNX, with symmetric Q/DQ placed as NVIDIA asks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from hvexport.graph.drafts import Draft
from hvexport.graph.edit import (
    attribute,
    constant,
    module_of,
    nodes,
    operands,
    producer,
    sole_consumer,
)
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.placement import Rules
from hvexport.quantize.plan import Integers
from hvexport.quantize.simulation import simulate
from hvexport.quantize.sites import Site
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.errors import CheckFailed
from hvexport.runtime.sessions import Session
from hvexport.targets.base import Form, Target
from hvexport.targets.forms.qdq import insert_qdq


def _saving(site: Site, encoding: Encoding) -> float:
    """Only the proportions matter. A scale or shift joins the kernel before it, nearly free."""
    spelled = (encoding.strength > 0 and not site.absorbs_scale) + (
        encoding.shifted and not site.absorbs_shift
    )
    return 0.001 * site.multiply_adds + 0.03 * site.weights - 0.01 * spelled * site.input_size


class TensorRt(Target):
    """The portable graph already has attention as TensorRT fuses it: four axes, the scale in the
    queries, and nothing but a bias between the first product and the softmax."""

    name = "tensorrt"
    rules = Rules(_saving, signed=True, depthwise=False, may_saturate=False)
    writable = ("fp32", "fp16", "int8")
    half_in_graph = ("fp16", "int8")

    def lower(self, model: ir.Model, form: Form, integers: Mapping[str, Integers]) -> None:
        insert_qdq(model, integers, signed=True)
        tidy(model)
        _quantize_skips(model.graph)
        check_quantizers(model.graph)

    def open_for_tuning(
        self, draft: Draft, threads: int | None, settings: Mapping[str, Any], timed: bool
    ) -> Session:
        """Simulated even where there is a GPU, so that every machine makes the same file."""
        return simulate(draft.path, threads)


def _quantize_skips(graph: ir.Graph) -> None:
    """An INT8 convolution fuses the Add after it only if the skip input is quantized too."""
    for conv in nodes(graph, "Conv"):
        add = sole_consumer(conv.outputs[0], "Add")
        if add is None or producer(conv.inputs[0], "DequantizeLinear") is None:
            continue
        for index, skip in enumerate(operands(add)):
            quantizer = next((n for n in skip.consumers() if n.op_type == "QuantizeLinear"), None)
            if quantizer is not None:
                add.replace_input_with(index, quantizer.outputs[0].consumers()[0].outputs[0])
    graph.sort()


def check_quantizers(graph: ir.Graph) -> None:
    """The builder accepts each of these faults, and then computes something else."""
    for node in nodes(graph, "QuantizeLinear", "DequantizeLinear"):
        stored, scale, zero = (constant(value) for value in (*node.inputs, None)[:3])
        fault = None
        if zero is None or zero.dtype != np.int8 or zero.any():
            fault = "its zero point is not an int8 zero"
        elif scale is None or not (scale > 0).all():
            fault = "its scale is not a positive constant"
        elif stored is None and scale.size > 1:
            fault = "it scales an activation by channel"
        elif stored is not None and scale.size > 1:
            axis = attribute(node, "axis", 1) % stored.ndim
            readers = {reader.op_type for reader in node.outputs[0].consumers()}
            if any(axis != (0 if op == "Conv" else stored.ndim - 1) for op in readers):
                fault = "it scales weights along another axis than their outputs"
        if fault:
            raise CheckFailed(
                f"TensorRT would misread {node.op_type} in {module_of(node) or node.name}: {fault}"
            )
