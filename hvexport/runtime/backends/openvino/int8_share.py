"""How much of a model OpenVINO runs in INT8. It uses float wherever a device lacks a kernel."""

from collections.abc import Iterator
from math import prod
from typing import Any

_LAYER_KERNELS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul", "Gemm")
_CONVOLUTIONS = ("Convolution", "GroupConvolution")
_TRANSPOSED = ("ConvolutionBackpropData", "GroupConvolutionBackpropData")


def int8_share(model: Any, runtime_model: Any) -> float | None:
    """The share of the MACs of `model`'s layers. None if the device does not list its kernels."""
    kernels = [
        (info["runtimePrecision"].astype(str).lower(), info["originalLayersNames"].astype(str))
        for info in (op.get_rt_info() for op in runtime_model.get_ops())
        if "layerType" in info and info["layerType"].astype(str) in _LAYER_KERNELS
    ]
    in_int8 = {n for kind, names in kernels if kind in ("u8", "i8") for n in names.split(",")}
    macs = dict(_layer_macs(model))
    if not kernels or not any(macs.values()):
        return None
    return sum(macs[name] for name in in_int8.intersection(macs)) / sum(macs.values())


def _layer_macs(model: Any) -> Iterator[tuple[str, int]]:
    """A layer is a convolution, or a product with weights. Its shapes must be static to count."""
    activations = set()
    for op in model.get_ordered_ops():
        kind = op.get_type_name()
        varies = [value.get_node().get_name() in activations for value in op.input_values()]
        if kind == "Parameter" or any(varies):
            activations.add(op.get_name())
        if kind not in ("MatMul", *_CONVOLUTIONS, *_TRANSPOSED) or varies[:2] != [True, False]:
            continue
        # Each weight is used once at each position of this tensor.
        tensor = op.input_value(0) if kind in _TRANSPOSED else op.output(0)
        weights = op.input_value(1)
        if tensor.get_partial_shape().is_static and weights.get_partial_shape().is_static:
            sizes = list(tensor.get_shape()) or [1]
            positions = prod(sizes) // max(sizes[-1 if kind == "MatMul" else 1], 1)
            yield op.get_friendly_name(), positions * prod(weights.get_shape())
