"""Gives each tensor its place in memory.

1. A tensor that only its own task reads, row by row, exists as one tile in each thread's memory.
2. Constants and rows of padding lie at the start of the arena, and never change.
3. Every other tensor takes a buffer of the arena from its first phase to its last.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from hvexport.kernels.match.builder import UnsupportedError
from hvexport.kernels.program import Program, Tensor
from hvexport.kernels.schedule import Phase, Task
from hvexport.runtime.tensor_spec import Array

ALIGNMENT = 64
_LARGEST_ARENA = 1 << 31  # tables hold 32-bit offsets


@dataclass
class _Lifetime:
    tensor: Tensor
    bytes: int
    first: int
    last: int


class Layout:
    def __init__(self, program: Program, phases: Sequence[Phase]) -> None:
        self.program = program
        self.places: dict[Tensor, int] = {}
        """Offsets in the arena, or in a thread's tile memory."""
        reads = {
            op: [tensor for rows in op.reads for tensor in program.owners(rows.starts)]
            for op in program.operators
        }
        tasks = [(number, task) for number, phase in enumerate(phases) for task in phase]
        users: dict[Tensor, list[tuple[int, Task | None, int]]] = {}
        for port in program.inputs:
            users.setdefault(port.tensor, []).append((-1, None, 0))
        for number, task in tasks:
            for position, op in enumerate(task.operators):
                for tensor in (*op.outputs, *reads[op]):
                    users.setdefault(tensor, []).append((number, task, position))
        for port in program.outputs:
            users.setdefault(port.tensor, []).append((len(phases), None, 0))

        self._strides = _padded_strides(program)
        self._constants = [tensor for tensor in users if tensor.constant is not None]
        self._padding_bytes = _aligned(4 * self._widest_padding())
        self.constant_bytes = self._place(
            (_Lifetime(tensor, tensor.bytes, 0, 0) for tensor in self._constants),
            self._padding_bytes * len(program.paddings),
        )
        shared, tiles = [], dict[Task, list[_Lifetime]]()
        for tensor, uses in users.items():
            (first, owner, written), (last, _, read) = uses[0], uses[-1]
            if tensor.constant is not None:
                continue
            if owner and owner.split == "rows" and all(use[1] is owner for use in uses):
                size = owner.largest * self.stride(tensor)
                tiles.setdefault(owner, []).append(_Lifetime(tensor, size, written, read))
            else:
                shared.append(_Lifetime(tensor, tensor.rows * self.stride(tensor), first, last))
        self._in_tiles = {life.tensor for lives in tiles.values() for life in lives}
        # A dot product may read up to three bytes past a row, and multiply them by zero.
        self.tile_bytes = (
            max((self._place(own, 0) for own in tiles.values()), default=0) + ALIGNMENT
        )
        self.arena_bytes = self._place(shared, self.constant_bytes) + ALIGNMENT
        if self.arena_bytes > _LARGEST_ARENA:
            raise UnsupportedError("its activations need over 2 GB")

    def stride(self, tensor: Tensor) -> int:
        """The bytes from one row to the next."""
        return self._strides.get(tensor, tensor.width * tensor.item_bytes)

    def is_in_tile(self, ids: Array) -> bool:
        return ids.max() >= 0 and self.program.owner(int(ids.max())) in self._in_tiles

    def offsets(self, ids: Array) -> Array:
        """In bytes. A tile's are counted as though it held the whole tensor."""
        offsets: Array = (-1 - ids) * self._padding_bytes
        for tensor in self.program.owners(ids):
            index, item = ids - tensor.base, tensor.item_bytes
            own = self.places[tensor] + index * item
            if gap := self.stride(tensor) - tensor.width * item:
                own += index // tensor.width * gap
            np.copyto(offsets, own, where=index >= 0)  # `owners` lists the lowest ids first
        return offsets

    def constants(self, signed_activations: bool) -> Array:
        """The first `constant_bytes` of the arena."""
        image = np.zeros(self.constant_bytes, np.uint8)
        for index, (kind, value) in enumerate(self.program.paddings):
            row = image[index * self._padding_bytes :][: self._padding_bytes]
            if kind == "float":
                row.view(np.float32)[:] = value
            else:
                row[:] = int(value) ^ 128 * (signed_activations and kind == "quantized")
        for tensor in self._constants:
            values = np.asarray(tensor.constant, np.float32).ravel()
            image[self.places[tensor] :][: tensor.bytes] = values.view(np.uint8)
        return image

    def _widest_padding(self) -> int:
        reads = (rows for op in self.program.operators for rows in op.reads)
        return max((rows.width for rows in reads if rows.starts.min() < 0), default=0)

    def _place(self, lifetimes: Iterable[_Lifetime], start: int) -> int:
        """Reuses the smallest free buffer that fits, and returns the end of the last buffer.

        Tensors of one size then take turns in the same buffers, so that a thread finds its own rows
        in its own cache.
        """
        buffers: dict[int, tuple[int, int]] = {}  # by offset: its size, and when it was last used
        for life in sorted(lifetimes, key=lambda life: life.first):
            free = [
                (size, -last, offset)
                for offset, (size, last) in buffers.items()
                if last < life.first and size >= life.bytes
            ]
            size, _, offset = min(free, default=(_aligned(life.bytes), 0, start))
            start = max(start, offset + size)
            buffers[offset], self.places[life.tensor] = (size, life.last), offset
        return start


def _padded_strides(program: Program) -> dict[Tensor, int]:
    """Rows a multiple of 512 bytes apart compete for a few sets of the cache, so they get a gap.

    A tensor stays dense if it is copied in or out, or if an operator reads across its rows.
    """
    ports = {port.tensor for port in (*program.inputs, *program.outputs)}
    strides = {
        tensor: row_bytes + ALIGNMENT
        for tensor in program.tensors
        if (row_bytes := tensor.width * tensor.item_bytes) % 512 == 0
        if tensor not in ports and tensor.constant is None
    }
    for rows in (rows for op in program.operators for rows in op.reads):
        for tensor in strides.keys() & program.owners(rows.starts):
            own = rows.starts[
                (rows.starts >= tensor.base) & (rows.starts < tensor.base + tensor.size)
            ]
            if ((own - tensor.base) % tensor.width).max() + rows.width > tensor.width:
                del strides[tensor]
    return strides


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
