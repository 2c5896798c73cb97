"""Runs a program in plain NumPy. Tests compare the matcher and the emitted kernels with it."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
from scipy import special

from hvexport.kernels import program as ops
from hvexport.runtime.tensor_spec import Array

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "erf": special.erf,
    "tanh": np.tanh,
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x * special.ndtr(x),
    "quantize": lambda x, gain, zero: np.rint(x * gain + zero).clip(0, 255),
}


def interpret(program: ops.Program, inputs: Sequence[Array]) -> list[Array]:
    """The outputs for one run's inputs."""
    memory = _Memory(program)
    for port, array in zip(program.inputs, inputs, strict=True):
        memory.values[port.tensor.ids] = array.reshape(port.tensor.rows, -1)
    for operator in program.operators:
        if isinstance(operator, ops.Attention):
            memory.values[_ids(operator.destination)] = _attention(operator, memory)
        else:
            _store(operator, _result(operator, memory), memory)
    return [memory.values[p.tensor.ids].reshape(p.shape).astype(p.dtype) for p in program.outputs]


class _Memory:
    """One array for all ids. The padding values come last, where negative ids find them."""

    def __init__(self, program: ops.Program) -> None:
        last = program.tensors[-1]
        self.values = np.full(last.base + last.size + len(program.paddings), np.nan)
        for index, (_, value) in enumerate(program.paddings):
            self.values[-1 - index] = value
        for tensor in program.tensors:
            if tensor.constant is not None:
                self.values[tensor.ids] = tensor.constant

    def read(self, rows: ops.Rows) -> Array:
        """(rows, taps, width)."""
        return np.asarray(self.values[_ids(rows)])


def _ids(rows: ops.Rows) -> Array:
    starts = rows.starts[..., None]
    return np.asarray(starts + np.arange(rows.width) * (starts >= 0))


def _result(op: ops.Operator, memory: _Memory) -> Array | None:
    read = [memory.read(rows) for rows in op.operands]
    result: Array | None = None
    if isinstance(op, ops.Copy):
        result = np.concatenate([piece.reshape(op.rows, -1) for piece in read], 1)
        if isinstance(op, ops.Product):
            result = (result - op.zero_point) @ op.weight * (1 if op.scale is None else op.scale)
            result += op.bias
    elif isinstance(op, ops.BatchedProduct):
        result = (read[0].reshape(len(read[1]), -1, op.left.width) @ read[1]).reshape(op.rows, -1)
    elif isinstance(op, ops.Depthwise):
        height, width, _ = op.weight.shape
        columns = np.arange(op.run)[:, None] * op.stride + np.arange(width) * op.dilation
        windows = read[0].reshape(len(read[0]), height, -1, op.width)[:, :, columns]
        result = np.einsum("nyrxc,yxc->nrc", windows, op.weight).reshape(op.rows, -1) + op.bias
    elif isinstance(op, ops.Pool) and op.weights is not None:
        result = np.einsum("ntc,nt->nc", read[0], op.weights)
    elif isinstance(op, ops.Pool | ops.Reduce):
        method = getattr(read[0], {"variance": "var"}.get(op.mode, op.mode))
        result = method(1 if isinstance(op, ops.Pool) else 2)
    elif isinstance(op, ops.Norm):
        x = read[0][:, 0]
        result = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + op.epsilon)
    return result


def _attention(op: ops.Attention, memory: _Memory) -> Array:
    query, key, value = map(memory.read, op.operands)
    scores = query @ key.transpose(0, 2, 1) * op.scale
    if op.biases is not None:
        scores += op.biases[op.bias_index]
    return np.asarray(special.softmax(scores, -1) @ value)


def _store(op: ops.Operator, result: Array | None, memory: _Memory) -> None:
    @cache
    def value(part: ops.Expression) -> Array | None:
        if isinstance(part, ops.Apply):
            return FUNCTIONS[part.function](*map(value, part.arguments))
        if isinstance(part, ops.Load):
            return memory.read(part.rows)[:, 0]
        return part.values if isinstance(part, ops.Constant) else result

    for tensor, expression in op.outputs.items():
        memory.values[tensor.ids] = value(expression)
