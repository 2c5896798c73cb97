"""Computes an operator's outputs from its result, and stores them."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from hvexport.kernels.emit.code import Element, Index, Value
from hvexport.kernels.emit.functions import to_bytes
from hvexport.kernels.emit.kernel import Kernel
from hvexport.kernels.program import (
    Apply,
    Constant,
    Expression,
    Load,
    Operator,
    Result,
    Rows,
    expressions_in,
)
from hvexport.runtime.tensor_spec import Array

_ONE, _ZERO = np.ones(1), np.zeros(1)


@dataclass(frozen=True, eq=False)
class _Affine:
    """`source * gain + offset`. A chain of constant scales and shifts is one such instruction."""

    source: Expression
    gain: Array
    offset: Array

    def then(self, gain: Array, offset: Array) -> _Affine:
        return _Affine(self.source, self.gain * gain, self.offset * gain + offset)


class Epilogue:
    """The operator's result is `gain` times what its kernel computed, plus `offset`."""

    def __init__(
        self, kernel: Kernel, op: Operator, gain: Array = _ONE, offset: Array = _ZERO
    ) -> None:
        self._kernel, self._op, self._gain, self._offset = kernel, op, gain, offset
        self._affine, self._address = cache(self._fold), cache(kernel.address)
        self._constants: dict[tuple[_Affine | Constant, str], Value] = {}
        self._outputs = {tensor: Rows(tensor.row_starts, tensor.width) for tensor in op.outputs}
        self.lanes = max(4 * kernel.isa.lanes if kernel.isa.lanes < 16 else 32, 16)
        """Columns at a time. Several vectors keep the pipelines full during a polynomial."""

    def store_block(
        self, rows: tuple[Index, Index], first: Index, width: int, buffer: Value, stride: int
    ) -> None:
        """Takes the results from a buffer with `stride` floats for each of these rows."""
        kernel, (begin, end) = self._kernel, rows
        for column, lanes in kernel.spans(width, self.lanes):
            for row in kernel.loop(begin, end):
                result = kernel.load(buffer + ((row - begin) * stride + column) * 4, "float", lanes)
                self.store(row, first + column, lanes, result)

    def prefetch(self, row: Index, column: Index, width: int) -> None:
        """Prefetches what `store` will read and write in large tensors."""
        kernel = self._kernel
        loads = (part.rows for part in expressions_in(self._op) if isinstance(part, Load))
        for rows in (*self._outputs.values(), *loads):
            if rows.width > 1 and kernel.is_in_large_tensor(rows):
                item = kernel.layout.program.owner(int(rows.starts.max())).item_bytes
                kernel.prefetch(self._address(rows)(row, 0) + column * item, width * item)

    def store(self, row: Index, column: Index, lanes: int, result: Value | None) -> None:
        kernel = self._kernel

        def constant(owner: _Affine | Constant, name: str) -> Value:
            values = getattr(owner, name)
            if (owner, name) not in self._constants:
                self._constants[owner, name] = kernel.floats(values)
            if values.size == 1:
                return kernel.broadcast(self._constants[owner, name], "float", lanes)
            return kernel.load(self._constants[owner, name] + column * 4, "float", lanes)

        @cache
        def value(affine: _Affine) -> Value:
            x = source(affine.source)
            if (affine.gain != 1).any():
                x = _as_floats(x) * constant(affine, "gain")
            return _as_floats(x) + constant(affine, "offset") if affine.offset.any() else x

        @cache
        def source(part: Expression) -> Value:
            if isinstance(part, Constant):
                return constant(part, "values")
            if isinstance(part, Load):
                element, start = element_of(kernel, part.rows), self._address(part.rows)(row, 0)
                if part.rows.width == 1:
                    return kernel.broadcast(start, element, lanes)
                return kernel.load(
                    start + column * (4 if element == "float" else 1), element, lanes
                )
            if isinstance(part, Apply):
                arguments = (_as_floats(value(self._affine(own))) for own in part.arguments)
                computed: Value = getattr(kernel.functions, part.function)(*arguments)
                return computed
            assert result is not None
            return result

        # All loads come before the first store, which LLVM must assume to overlap them.
        values = {tensor: value(self._affine(part)) for tensor, part in self._op.outputs.items()}
        for tensor, x in values.items():
            if tensor.type == "float":
                x = _as_floats(x)
            elif _is_quantize(self._op.outputs[tensor]):
                x = to_bytes(_as_floats(x), kernel.isa.signed_activations)
            elif x.element == "float":  # whole numbers, for an integer output
                x = x.convert("fptosi", "i64")
                if tensor.type != "int64":
                    x = x.convert("trunc", "i32" if tensor.type == "int32" else "i8")
            kernel.store(
                self._address(self._outputs[tensor])(row, 0) + column * tensor.item_bytes, x
            )

    def _fold(self, part: Expression) -> _Affine:
        if isinstance(part, Result):
            return _Affine(part, self._gain, self._offset)
        if isinstance(part, Apply):
            terms = [
                own.values.astype(float) for own in part.arguments if isinstance(own, Constant)
            ]
            others = [own for own in part.arguments if not isinstance(own, Constant)]
            if len(others) == 1 and terms and np.isfinite(terms[0]).all():
                x, comes_first = self._affine(others[0]), part.arguments[0] is others[0]
                match part.function:
                    case "quantize":
                        return x.then(
                            terms[0], terms[1] - 128 * self._kernel.isa.signed_activations
                        )
                    case "add":
                        return x.then(_ONE, terms[0])
                    case "subtract":
                        return x.then(_ONE, -terms[0]) if comes_first else x.then(-_ONE, terms[0])
                    case "multiply":
                        return x.then(terms[0], _ZERO)
                    case "divide" if comes_first and terms[0].all():
                        return x.then(1 / terms[0], _ZERO)
        return _Affine(part, _ONE, _ZERO)


def element_of(kernel: Kernel, rows: Rows) -> Element:
    return "float" if kernel.layout.program.type_of(rows.starts) == "float" else "i8"


def _is_quantize(part: Expression) -> bool:
    return isinstance(part, Apply) and part.function == "quantize"


def _as_floats(x: Value) -> Value:
    """Bytes here are the pixels of a uint8 input."""
    return x if x.element == "float" else x.convert("uitofp", "float")
