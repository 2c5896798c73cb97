"""The elementwise functions. Their polynomials are fitted here, so no table of numbers is kept.

An FP32 program is accurate to about 1e-6. An INT8 program uses shorter polynomials, whose error of
about 1e-3 is well under one quantization step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from hvexport.kernels.emit.code import Value
from hvexport.runtime.tensor_spec import Array

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding this rounds a float to a whole number, held in its lowest bits
_TAIL_END, _FAST_GELU_END, _FAST_SILU_END = 6.0, 3.4, 9.0
_NEAR_ZERO = 0.05


@dataclass(frozen=True)
class Functions:
    """Each method has the name of a function in `program.Apply`."""

    fast: bool

    add, subtract = staticmethod(Value.__add__), staticmethod(Value.__sub__)
    multiply, divide = staticmethod(Value.__mul__), staticmethod(Value.__truediv__)
    maximum, minimum = staticmethod(Value.maximum), staticmethod(Value.minimum)

    def sqrt(self, x: Value) -> Value:
        return x.code.call("llvm.sqrt", "float", x.lanes, x)

    def exp(self, x: Value) -> Value:
        return self.exp2((x * LOG2_E).maximum(-125).minimum(128))

    def exp2(self, x: Value) -> Value:
        """For `x` from -125 to 128."""
        rounded = x + _ROUNDER
        fraction = _polynomial(x - (rounded - _ROUNDER), _exp2_terms(3 if self.fast else 5))
        exponent = rounded.reinterpret("i32") << 23
        return (fraction.reinterpret("i32") + exponent).reinterpret("float")

    def sigmoid(self, x: Value) -> Value:
        return 1 / (self.exp2((x * -LOG2_E).maximum(-125).minimum(125)) + 1)

    def silu(self, x: Value) -> Value:
        if not self.fast:
            return x * self.sigmoid(x)
        near, (above, below) = (
            x.maximum(-_FAST_SILU_END).minimum(_FAST_SILU_END),
            _fast_silu_terms(),
        )
        square = near * near
        return x * (near * _polynomial(square, above) / _polynomial(square, below) + 0.5)

    def tanh(self, x: Value) -> Value:
        series = x * _polynomial(x * x, (1, -1 / 3, 2 / 15))
        return (_magnitude(x) < _NEAR_ZERO).select(series, self.sigmoid(x * 2) * 2 - 1)

    def erf(self, x: Value) -> Value:
        series = x * _polynomial(x * x, (1, -1 / 3, 1 / 10)) * (2 / math.sqrt(math.pi))
        size = 1 - self._normal_tail((_magnitude(x) * math.sqrt(2)).minimum(_TAIL_END)) * 2
        signed = x.code.call("llvm.copysign", "float", x.lanes, size, x)
        return (_magnitude(x) < _NEAR_ZERO).select(series, signed)

    def gelu(self, x: Value) -> Value:
        if self.fast:
            near = x.maximum(-_FAST_GELU_END).minimum(_FAST_GELU_END)
            return x * (near * _polynomial(near * near, _fast_gelu_terms()) + 0.5)
        size = _magnitude(x).minimum(_TAIL_END)
        return x.maximum(0) - size * self._normal_tail(size)

    def _normal_tail(self, size: Value) -> Value:
        """The probability that a standard normal value exceeds `size`."""
        return self.exp2(_polynomial(size, _tail_terms()))


def to_bytes(x: Value, signed: bool) -> Value:
    """Rounds to the nearest, and saturates."""
    whole = x.code.call("llvm.lrint", "i32", x.lanes, x)
    lowest = -128 if signed else 0
    return whole.maximum(lowest).minimum(lowest + 255).convert("trunc", "i8")


def _magnitude(x: Value) -> Value:
    return x.code.call("llvm.fabs", "float", x.lanes, x)


def _polynomial(x: Value, terms: tuple[float, ...]) -> Value:
    """`terms` starts with the constant one."""
    y = x.like(terms[-1])
    for term in terms[-2::-1]:
        y = y * x + term
    return y


def _fit(x: Array, y: Array, degree: int, weights: Array) -> tuple[float, ...]:
    """Least squares, reweighted until the largest weighted error is nearly the least possible."""
    fit: Callable[..., Array] = np.polynomial.polynomial.polyfit
    emphasis = np.ones_like(x)
    for _ in range(30):
        terms = fit(x, y, degree, w=weights * emphasis**0.5)
        emphasis *= np.abs(np.polynomial.polynomial.polyval(x, terms) - y) * weights + 1e-30
        emphasis /= emphasis.max()
    return tuple(terms.tolist())


@cache
def _exp2_terms(degree: int) -> tuple[float, ...]:
    x = np.linspace(-0.5, 0.5, 200)
    return (1.0, *_fit(x, (2**x - 1) / x, degree - 1, np.abs(x) / 2**x))


@cache
def _tail_terms() -> tuple[float, ...]:
    x = np.linspace(1e-3, _TAIL_END, 400)
    tail = special.ndtr(-x)
    return (-1.0, *_fit(x, (np.log2(tail) + 1) / x, 5, x * (tail * np.maximum(x, 1) + 1e-6)))


@cache
def _fast_gelu_terms() -> tuple[float, ...]:
    """The large weight at the end makes the result there exactly 0 or x, as it stays beyond."""
    x = np.linspace(1e-3, _FAST_GELU_END, 400)
    y, weights = (special.ndtr(x) - 0.5) / x, x * np.maximum(x, 1)
    y[-1], weights[-1] = 0.5 / x[-1], 1e5
    return _fit(x * x, y, 5, weights)


@cache
def _fast_silu_terms() -> tuple[tuple[float, ...], tuple[float, ...]]:
    """A numerator and a denominator, in x², whose ratio is `(sigmoid(x) - 0.5) / x`."""
    x = np.linspace(1e-3, _FAST_SILU_END, 400)
    y, weights = (special.expit(x) - 0.5) / x, x * np.maximum(x, 1) / (1 + x * x / 8)
    y[-1], weights[-1] = 0.5 / x[-1], 1e5
    columns = np.stack([x**0, x**2, -y * x**2, -y * x**4], 1) * weights[:, None]
    a, b, c, d = np.linalg.lstsq(columns, y * weights, rcond=None)[0].tolist()
    return (a, b), (1.0, c, d)
