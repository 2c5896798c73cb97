"""What each target accepts, and how to lower a graph for it."""

import onnx_ir as ir

from hvexport.targets.base import Form, Target
from hvexport.targets.onnxruntime import OnnxRuntime
from hvexport.targets.openvino import OpenVino
from hvexport.targets.tensorrt import TensorRt

__all__ = ["TARGETS", "Form", "Target", "lower"]

TARGETS: dict[str, Target] = {t.name: t for t in (OnnxRuntime(), OpenVino(), TensorRt())}


def lower(model: ir.Model, target: str) -> ir.Model:
    """`model`, changed in place to the target's usual FP32 form."""
    TARGETS[target].lower(model, TARGETS[target].usual_form("fp32"), {})
    return model
