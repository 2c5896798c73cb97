"""Adding operators to a program, and finding rows in arrays of element ids."""

from itertools import groupby
from typing import Any

import numpy as np

from hvexport.kernels.program import Copy, ElementType, Expression, Operator, Program, Result, Rows
from hvexport.runtime.tensor_spec import Array

Ids = Array
"""A value of the graph: in its shape, the id of each element. Constants are arrays of floats."""

_IDS_IN_CACHE = 1 << 15


class UnsupportedError(Exception):
    """The graph holds something that the compiler has no kernel for."""


class Builder:
    def __init__(self) -> None:
        self.program = Program()
        self.module = ""
        """The PyTorch module of the node that is being matched."""

    def add(
        self, operator: Operator, type: ElementType = "float", epilogue: Expression | None = None
    ) -> Ids:
        """Appends an operator, and returns its result as (rows, width)."""
        tensor = self.program.new_tensor(operator.rows, operator.width, type)
        operator.module, operator.outputs = self.module, {tensor: epilogue or Result()}
        self.program.operators.append(operator)
        return tensor.ids

    def as_ids(self, value: Array) -> Ids:
        """A constant becomes a tensor of the program."""
        if is_ids(value):
            return value
        matrix = np.asarray(value, np.float32).reshape(-1, value.shape[-1] if value.ndim else 1)
        return self.program.new_tensor(*matrix.shape, constant=matrix).ids.reshape(value.shape)

    def copy(self, matrix: Ids) -> Ids:
        """The same values in a tensor of their own."""
        rows, width = matrix.shape
        return self.add(
            Copy(rows=rows, width=width, pieces=pieces_of(matrix)), self.program.type_of(matrix)
        )

    def rows(self, matrix: Ids) -> Rows:
        """Each row as one run of memory, which takes a copy if it is not."""
        if not _continues(matrix).all():
            matrix = self.copy(matrix)
        return Rows(matrix[:, :1].copy(), matrix.shape[1])

    def dense(self, ids: Ids) -> Ids:
        """The same values in a tensor of their own, with the axes in their stored order."""
        order = storage_order(ids)
        stored = ids.transpose(order)
        # A short innermost axis, such as an image's three colours, would make poor rows.
        inner = 2 if stored.ndim > 2 and stored.shape[-1] < 4 else 1
        copied = self.copy(stored.reshape(-1, np.prod(stored.shape[-inner:], dtype=int)))
        return copied.reshape(stored.shape).transpose(*np.argsort(order))


def is_ids(value: Array) -> bool:
    return bool(value.dtype == np.int64)


def storage_order(ids: Ids) -> list[int]:
    """The axes from the one with the longest step in memory to the one with the shortest."""
    inside: tuple[Any, ...] = np.unravel_index(ids.argmax(), ids.shape)  # not padding

    def step(axis: int) -> float:
        line = ids[(*inside[:axis], slice(None), *inside[axis + 1 :])]
        steps = np.abs(np.diff(line[line >= 0]))
        return float(steps[steps > 0].min()) if steps.any() else np.inf

    return sorted(range(ids.ndim), key=lambda axis: -step(axis))


def pieces_of(matrix: Ids) -> list[Rows]:
    """Cuts the columns into runs of memory. Neighbouring runs of one width are a piece's taps."""
    firsts = _run_starts(matrix)
    widths = np.diff([*firsts, matrix.shape[1]]).tolist()
    runs = groupby(zip(firsts, widths, strict=True), key=lambda run: run[1])
    return [Rows(matrix[:, [first for first, _ in same]], width) for width, same in runs]


def run_width(matrix: Ids) -> int:
    """The greatest width that cuts every row into runs of memory."""
    return int(np.gcd.reduce([*_run_starts(matrix), matrix.shape[1]]))


def stored_columns(matrix: Ids) -> Array:
    """The order of columns that gives the fewest runs, for an operator that takes any order."""
    given = np.arange(matrix.shape[1])
    if _continues(matrix).all():
        return given
    stored = np.argsort(matrix[matrix.min(1).argmax()], kind="stable")
    return stored if _continues(matrix[:, stored]).sum() > _continues(matrix).sum() else given


def stored_rows(matrix: Ids) -> tuple[Ids, Array]:
    """The distinct rows in their stored order, and where each given row is among them.

    An operator that treats each row alone runs on these, so that it can share a tile with the
    operator before it, whatever windows the graph has cut in between.
    """
    _, first, inverse = np.unique(matrix[:, 0], return_index=True, return_inverse=True)
    if len(first) == len(matrix) or (matrix[first[inverse]] == matrix).all():
        return matrix[first], inverse
    return matrix, np.arange(len(matrix))


def _continues(matrix: Ids) -> Array:
    """For each column but the first, whether it follows the one before in every row."""
    follows = np.ones(matrix.shape[1] - 1, bool)
    step = max(_IDS_IN_CACHE // matrix.shape[1], 1)
    for first in range(0, len(matrix), step):
        block = matrix[first : first + step]
        follows &= (block[:, 1:] - block[:, :-1] == (block[:, :-1] >= 0)).all(0)
        if not follows.any():
            break
    return follows


def _run_starts(matrix: Ids) -> list[int]:
    return [0, *(np.flatnonzero(~_continues(matrix)) + 1).tolist()]
