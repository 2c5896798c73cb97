"""ONNX's elementwise operators, written with the few functions that the kernels have."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

from hvexport.kernels.match.builder import UnsupportedError, is_ids
from hvexport.runtime.tensor_spec import Array

Function = Callable[..., Array]
"""Takes a function's name and its operands."""

_DIRECT = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Max": "maximum",
    "Min": "minimum", "Sum": "add", "Sqrt": "sqrt", "Exp": "exp", "Erf": "erf", "Tanh": "tanh",
    "Sigmoid": "sigmoid",
}  # fmt: skip


def formula(
    f: Function, op_type: str, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> Array | None:
    """None if `op_type` is not one of these. An optional input that is absent is None."""
    x = inputs[0]

    def hard_sigmoid(slope: float, offset: float) -> Array:
        return f("minimum", f("maximum", f("add", f("multiply", x, slope), offset), 0), 1)

    match op_type:
        case _ if op_type in _DIRECT:
            name = _DIRECT[op_type]
            is_unary = len(inputs) == 1 and op_type not in ("Max", "Min", "Sum")
            return f(name, x) if is_unary else reduce(lambda a, b: f(name, a, b), inputs)
        case "Relu":
            return f("maximum", x, 0)
        case "Neg":
            return f("multiply", x, -1)
        case "Abs":
            return f("maximum", x, f("multiply", x, -1))
        case "Reciprocal":
            return f("divide", 1, x)
        case "Clip":
            for name, bound in zip(("maximum", "minimum"), inputs[1:], strict=False):
                x = x if bound is None else f(name, x, bound)
            return x  # type: ignore[no-any-return]
        case "LeakyRelu" | "PRelu":
            slope = inputs[1] if op_type == "PRelu" else attributes.get("alpha", 0.01)
            return f("add", f("maximum", x, 0), f("multiply", f("minimum", x, 0), slope))
        case "Elu":
            below = f("subtract", f("exp", f("minimum", x, 0)), 1)
            return f("add", f("maximum", x, 0), f("multiply", below, attributes.get("alpha", 1.0)))
        case "HardSigmoid":
            return hard_sigmoid(attributes.get("alpha", 0.2), attributes.get("beta", 0.5))
        case "HardSwish":
            return f("multiply", x, hard_sigmoid(1 / 6, 0.5))
        case "Gelu" if attributes.get("approximate", "none") == "none":
            return f("gelu", x)
        case "Gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z)
            gain = 2 * math.sqrt(2 / math.pi)
            cubic = f("add", f("multiply", f("multiply", x, x), 0.044715 * gain), gain)
            return f("multiply", x, f("sigmoid", f("multiply", x, cubic)))
        case "Mish":  # tanh(softplus(x)) is 1 - 2 / ((1 + exp(x))² + 1)
            grown = f("exp", f("minimum", x, 20))
            n = f("multiply", grown, f("add", grown, 2))
            return f("multiply", x, f("divide", n, f("add", n, 2)))
        case "Pow":
            return _power(f, x, inputs[1])
    return None


def _power(f: Function, x: Array, exponent: Array) -> Array:
    power = None if is_ids(exponent) or exponent.size != 1 else float(exponent.item())
    if power not in (-2, -1, -0.5, 0.5, 1, 2, 3, 4):
        raise UnsupportedError("its exponent is not a small whole number, or a half")
    size = abs(power)
    y = f("sqrt", x) if size == 0.5 else reduce(lambda a, b: f("multiply", a, b), [x] * int(size))
    return y if power > 0 else f("divide", 1, y)
