"""Elementwise functions, computed in the order in which one of their operands is stored."""

import numpy as np

from hvexport.kernels.interpreter import FUNCTIONS
from hvexport.kernels.match.builder import Builder, Ids, is_ids
from hvexport.kernels.program import Apply, Constant, Elementwise, Expression, Load, Rows
from hvexport.runtime.tensor_spec import Array

_NARROWEST_SUBROW = 4


def apply(builder: Builder, function: str, *given: Array | float) -> Array:
    """`function` of ids and constants, which broadcast against each other."""
    operands = [x if isinstance(x, np.ndarray) else np.asarray(x, np.float32) for x in given]
    if not any(map(is_ids, operands)):
        return np.asarray(FUNCTIONS[function](*operands), np.float32)
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    blocks = _blocks_of_lead(builder, operands, shape)
    result = np.empty(np.prod(shape, dtype=int), np.int64)
    for positions in blocks:
        matrices = [
            x if x.size == 1 and not is_ids(x) else np.broadcast_to(x, shape).ravel()[positions]
            for x in operands
        ]
        width = _shared_width([matrix for matrix in matrices if is_ids(matrix)])
        arguments = tuple(_argument(builder, matrix, width) for matrix in matrices)
        result[positions.ravel()] = builder.add(
            Elementwise(rows=positions.size // width, width=width),
            "quantized" if function == "quantize" else "float",
            Apply(function, arguments),
        ).ravel()
    return result.reshape(shape)


def _blocks_of_lead(builder: Builder, operands: list[Array], shape: tuple[int, ...]) -> list[Array]:
    """Matrices of positions in the result, each of which walks through one tensor's rows.

    The operand to follow is a whole tensor if there is one, and the latest, so that this function
    can join that tensor's epilogue. If every operand has padding or repeats, one is copied first.
    """
    size = np.prod(shape, dtype=int)
    computed = sorted(
        (n for n, x in enumerate(operands) if is_ids(x)), key=lambda n: -operands[n].max()
    )
    full = [operands[n].ravel() for n in computed if operands[n].size == size]
    for find in (_whole_tensor, _parts_of_tensors):
        for ids in full:
            if blocks := find(builder, ids):
                return blocks
    largest = max(computed, key=lambda n: operands[n].size)
    operands[largest] = builder.dense(np.broadcast_to(operands[largest], shape))
    return _whole_tensor(builder, operands[largest].ravel())


def _whole_tensor(builder: Builder, ids: Ids) -> list[Array]:
    low = int(ids.min())
    tensor = builder.program.owner(max(low, 0))
    if (low, ids.size) != (tensor.base, tensor.size) or ids.max() >= low + ids.size:
        return []
    positions = np.full(ids.size, -1)
    positions[ids - low] = np.arange(ids.size)
    return [positions.reshape(tensor.rows, tensor.width)] if positions.min() >= 0 else []


def _parts_of_tensors(builder: Builder, ids: Ids) -> list[Array]:
    order = np.argsort(ids, kind="stable")
    stored, blocks = ids[order], []
    if stored[0] < 0 or not np.diff(stored).all():
        return []
    for tensor in builder.program.owners(stored):
        start, stop = np.searchsorted(stored, [tensor.base, tensor.base + tensor.size])
        own = stored[start:stop] - tensor.base
        breaks = np.flatnonzero((np.diff(own) != 1) | (own[1:] % tensor.width == 0)) + 1
        blocks.append(order[start:stop].reshape(-1, np.gcd.reduce([*breaks, len(own)])))
    return blocks


def _shared_width(matrices: list[Ids]) -> int:
    """An operand with one value for each head cuts the rows into heads."""
    width = int(matrices[0].shape[1])
    for matrix in matrices:
        changes = np.flatnonzero(np.diff(matrix[0])) + 1
        if (
            repeats := int(np.gcd.reduce([*changes, width]))
        ) >= _NARROWEST_SUBROW and matrix.min() >= 0:
            width = repeats
    return width


def _argument(builder: Builder, values: Array, width: int) -> Expression:
    if values.size == 1 and not is_ids(values):
        return Constant(values.ravel())
    matrix = values.reshape(-1, width)
    if not is_ids(matrix) and (matrix == matrix[0]).all():
        return Constant(matrix[0, :1] if (matrix[0] == matrix[0, 0]).all() else matrix[0].copy())
    if (matrix == matrix[:, :1]).all():
        return Load(Rows(builder.as_ids(matrix[:, :1].copy()), 1))
    return Load(builder.rows(builder.as_ids(matrix)))
