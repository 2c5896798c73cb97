"""What a translation is given, and how it is registered."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript
import torch

from hvexport.capture.torch_internals import add_traced_node, torch_dtype_to_onnx_dtype

Size = int | ir.Value  # an `ir.Value` is an int64 scalar known only at run time

# A translation takes a Call and the operator's arguments, all by position, defaults filled in.
# It returns None to leave the call to the stock translation.
Translation = Callable[..., ir.Value | Sequence[ir.Value] | None]
TRANSLATIONS: dict[Any, Translation] = {}


def translates[Function: Translation](*names: str) -> Callable[[Function], Function]:
    """Registers a translation of these overloads, named as in `torch.ops.aten`."""

    def register(function: Function) -> Function:
        for name in names:
            overload = name if "." in name else f"{name}.default"
            TRANSLATIONS[attrgetter(overload)(torch.ops.aten)] = function
        return function

    return register


class Call:
    """One traced call of an operator. Calling it adds an ONNX node, as an `Emitter` does."""

    def __init__(self, node: torch.fx.Node, opset: int) -> None:
        self.target: Any = node.target
        self.result: Any = node.meta.get("val")  # a tensor with no data, or several
        self.opset = opset

    def __call__(self, op_type: str, *inputs: Any, **attrs: Any) -> ir.Value:
        return self.several(op_type, 1, *inputs, **attrs)[0]

    def several(self, op_type: str, count: int, *inputs: Any, **attrs: Any) -> list[ir.Value]:
        values = [x if x is None or isinstance(x, ir.Value) else self.const(x) for x in inputs]
        opset = onnxscript.values.Opset("", self.opset)
        return add_traced_node(
            opset, lambda made: ir.node(op_type, values, attrs, outputs=made), count
        )

    def const(self, data: Any) -> ir.Value:
        """A Constant node. Float data is cast to the dtype of the call's result."""
        array = np.asarray(data, order="C")
        if array.dtype.kind == "f":
            result = self.result if isinstance(self.result, torch.Tensor) else self.result[0]
            array = array.astype(torch_dtype_to_onnx_dtype(result.dtype).numpy())
        return self("Constant", value=ir.tensor(array))

    def vector(self, sizes: Sequence[Size]) -> ir.Value:
        if all(isinstance(size, int) for size in sizes):
            return self.const(np.array(sizes, np.int64))
        parts = [[n] if isinstance(n, int) else self("Reshape", n, [1]) for n in sizes]
        return self("Concat", *parts, axis=0)

    def size(self, x: ir.Value, axis: int) -> Size:
        dim = shape_of(x)[axis]
        return dim if isinstance(dim, int) else self("Gather", self("Shape", x), axis % rank(x))


def shape_of(x: ir.Value) -> ir.Shape:
    assert x.shape is not None
    return x.shape


def rank(x: ir.Value) -> int:
    return len(shape_of(x))


def fixed_shape(shape: Iterable[object]) -> list[int] | None:
    """A constant target for Reshape, if at most one size is dynamic."""
    sizes = [size if isinstance(size, int) else -1 for size in shape]
    return sizes if sizes.count(-1) < 2 else None


def per_axis(values: int | Sequence[Any], count: int) -> list[Any]:
    """ATen lets one number stand for all axes."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed
