"""Operators whose stock translations are wrong at exact zeros, or for operands of mixed types."""

import math
from collections.abc import Sequence

import onnx_ir as ir

from hvexport.capture.aten.call import Call, translates
from hvexport.capture.torch_internals import torch_dtype_to_onnx_dtype


@translates("atan2", "arctan2")
def angle(op: Call, y: ir.Value, x: ir.Value) -> ir.Value:
    def is_negative(value: ir.Value) -> ir.Value:
        """Tests the sign bit, so that -0.0 is negative too."""
        return op("Less", op("Add", value, op("Div", 1.0, value)), 0.0)

    y, x = _promoted(op, [y, x])
    slope = op("Where", op("Equal", y, 0.0), 0.0, op("Div", y, x))
    half_turn = op("Where", is_negative(y), -math.pi, math.pi)
    return op("Add", op("Atan", slope), op("Where", is_negative(x), half_turn, 0.0))


@translates("stack")
def stack(op: Call, tensors: Sequence[ir.Value], dim: int) -> ir.Value | None:
    if len({tensor.dtype for tensor in tensors}) == 1:
        return None
    return op("Concat", *(op("Unsqueeze", x, [dim]) for x in _promoted(op, tensors)), axis=dim)


def _promoted(op: Call, tensors: Sequence[ir.Value]) -> list[ir.Value]:
    dtype = torch_dtype_to_onnx_dtype(op.result.dtype)
    return [x if x.dtype == dtype else op("Cast", x, to=int(dtype)) for x in tensors]
