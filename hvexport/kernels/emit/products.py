"""Matrix products. A block of rows by a few vectors of columns stays in registers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from hvexport.kernels.emit.code import Element, Index, Value, Variable
from hvexport.kernels.emit.epilogue import Epilogue
from hvexport.kernels.emit.kernel import Kernel
from hvexport.kernels.program import BatchedProduct, Product
from hvexport.kernels.schedule import COLUMN_UNIT, FEWEST_PRODUCT_ROWS
from hvexport.quantize.rounding import PAIR_LIMIT, largest_sums_of_four
from hvexport.runtime.tensor_spec import Array

PANEL = 16
"""Weights are packed in panels of this many columns, which suits every vector width."""
_STEP_BYTES = 4  # what a lane takes of a row at each step: one float, or four bytes
_PREFETCHED_WEIGHT_BYTES = 32 << 10


class Accumulators:
    """The sums of a block: one register for each of `rows` x `vectors`."""

    def __init__(self, kernel: Kernel, initial: Sequence[Sequence[Value]]) -> None:
        self._kernel, self._sums = kernel, [list(map(Variable, row)) for row in initial]
        self._element = initial[0][0].element

    @classmethod
    def zeros(
        cls, kernel: Kernel, rows: int, vectors: int, element: Element = "float"
    ) -> Accumulators:
        return cls(kernel, [[kernel.number(0, element, kernel.isa.lanes)] * vectors] * rows)

    def add(self, *steps: tuple[Sequence[Value], Sequence[Value]]) -> None:
        """A step multiplies the value at each row's address by each of the vectors."""
        kernel, element = self._kernel, self._element
        for row, sums in enumerate(self._sums):
            left = [kernel.broadcast(rows[row], element, kernel.isa.lanes) for rows, _ in steps]
            for column, total in enumerate(sums):
                pairs = [(x, vectors[column]) for x, (_, vectors) in zip(left, steps, strict=True)]
                if element == "float":
                    total.value = sum((x * w for x, w in pairs), total.value)
                else:
                    in_bytes = [(x.reinterpret("i8"), w.reinterpret("i8")) for x, w in pairs]
                    total.value = kernel.isa.dot(total.value, in_bytes)

    def values(self) -> Iterator[tuple[int, int, Value]]:
        """Each row, first column and vector of sums, as floats."""
        for row, sums in enumerate(self._sums):
            for index, total in enumerate(sums):
                x = (
                    total.value
                    if self._element == "float"
                    else total.value.convert("sitofp", "float")
                )
                yield row, index * x.lanes, x

    def save(self, buffer: Value, stride: int) -> None:
        for row, column, x in self.values():
            self._kernel.store(buffer + (row * stride + column) * 4, x)


def block_rows(kernel: Kernel, vectors: int, element: Element = "float", steps: int = 1) -> int:
    """As many as leave registers for the operands of the steps that are added at once."""
    spare = (
        kernel.isa.registers
        - (vectors + 1) * steps
        - (element != "float") * kernel.isa.dot_registers
    )
    return min(spare // vectors, FEWEST_PRODUCT_ROWS)


def product(kernel: Kernel, op: Product) -> None:
    isa, by_rows = kernel.isa, kernel.task.split == "rows"
    element: Element = "float" if op.scale is None else "i32"
    steps = [-(-piece.width * op.weight.itemsize // _STEP_BYTES) for piece in op.pieces]
    firsts = [0, *accumulate(n * piece.taps for n, piece in zip(steps, op.pieces, strict=True))]
    weights, panel_bytes = kernel.constant(_packed(op)), firsts[-1] * PANEL * _STEP_BYTES
    addresses, epilogue = list(map(kernel.address, op.pieces)), _epilogue(kernel, op)
    joined = 2 if isa.joins_steps and _can_join_steps(op) else 1
    block = isa.block_vectors * isa.lanes
    stride = max(block, epilogue.lanes)
    rows: tuple[Index, Index] = (kernel.begin, kernel.end) if by_rows else (0, op.rows)
    buffer = kernel.buffer(stride * (kernel.task.largest if by_rows else op.rows))
    usual_rows = kernel.task.largest * 3 // 4 if by_rows else op.rows

    def multiply(row: Index, count: int, column: Index, vectors: int) -> Accumulators:
        sums = Accumulators.zeros(kernel, count, vectors, element)
        places = [divmod(index * isa.lanes, PANEL) for index in range(vectors)]
        offsets = [panel * panel_bytes + lane * _STEP_BYTES for panel, lane in places]
        panels = weights + column * (panel_bytes // PANEL)
        # Each block of rows prefetches its share of the next columns' weights, so that they come
        # from memory at an even pace.
        share = -(-block * _STEP_BYTES // max(usual_rows // count, 1))
        upcoming = panels + block // PANEL * panel_bytes
        upcoming += (row - rows[0]) // count * (firsts[-1] * share)

        def operands(starts: list[Value], step: Index, w: Value) -> tuple[list[Value], list[Value]]:
            right = [kernel.load(w + offset, element, isa.lanes) for offset in offsets]
            return [start + step * _STEP_BYTES for start in starts], right

        for piece, address, first, length in zip(op.pieces, addresses, firsts, steps, strict=False):
            for tap in kernel.loop(0, piece.taps):
                starts = [address(row + n, tap) for n in range(count)]
                for step in kernel.loop(0, length, joined, unroll=3):
                    number = first + tap * length + step
                    w = panels + number * (PANEL * _STEP_BYTES)
                    if op.weight.nbytes >= _PREFETCHED_WEIGHT_BYTES:
                        kernel.prefetch(upcoming + number * share, joined * share)
                    sums.add(
                        *(
                            operands(starts, step + n, w + n * PANEL * _STEP_BYTES)
                            for n in range(joined)
                        )
                    )
        return sums

    for first, width in _column_spans(kernel, op.width, stride):
        for column, columns in kernel.spans(width, block):
            vectors = -(-columns // isa.lanes)
            for row, count in _row_blocks(
                kernel, rows, op.rows, block_rows(kernel, vectors, element, joined)
            ):
                for n in range(count):
                    epilogue.prefetch(row + n, first + column, columns)
                sums = multiply(row, count, first + column, vectors)
                sums.save(buffer + ((row - rows[0]) * stride + column) * 4, stride)
        epilogue.store_block(rows, first, width, buffer, stride)


def batched_product(kernel: Kernel, op: BatchedProduct) -> None:
    isa, epilogue = kernel.isa, Epilogue(kernel, op)
    left, right = kernel.address(op.left), kernel.address(op.right)
    per_matrix, block = op.rows // len(op.right.starts), isa.block_vectors * isa.lanes
    count = min(block_rows(kernel, isa.block_vectors), per_matrix)
    buffer, counter = kernel.buffer(count * block), Variable(kernel.begin)
    for row in kernel.while_below(counter, kernel.end):
        matrix = row // per_matrix
        stop = (row + count).minimum(kernel.end).minimum((matrix + 1) * per_matrix)
        starts = [left((row + n).minimum(stop - 1), 0) for n in range(count)]
        for first, width in kernel.spans(op.width, block):
            parts = [(n, min(isa.lanes, width - n)) for n in range(0, width, isa.lanes)]
            sums = Accumulators.zeros(kernel, count, len(parts))
            for step in kernel.loop(0, op.left.width):
                w = right(matrix, step) + first * 4
                vectors = [kernel.load(w + 4 * n, "float", lanes) for n, lanes in parts]
                sums.add(([x + step * 4 for x in starts], [x.resized(isa.lanes) for x in vectors]))
            sums.save(buffer, block)
            epilogue.store_block((row, stop), first, width, buffer, block)
        counter.value = stop


def _column_spans(kernel: Kernel, width: int, size: int) -> Iterator[tuple[Index, int]]:
    if kernel.task.split == "rows":
        yield from kernel.spans(width, size)
        return
    assert COLUMN_UNIT % size == 0
    whole, stop = width - width % size, kernel.end * COLUMN_UNIT
    for first in kernel.loop(kernel.begin * COLUMN_UNIT, stop.minimum(whole), size):
        yield first, size
    if whole < width:
        for _ in kernel.loop(whole, stop.minimum(whole + 1)):  # only the last job gets here
            yield whole, width - whole


def _row_blocks(
    kernel: Kernel, rows: tuple[Index, Index], total: int, most: int
) -> Iterator[tuple[Index, int]]:
    """Blocks of `most` rows and then of one fewer, which cover nearly any count with no waste.

    If they cannot, the last block overlaps the one before.
    """
    begin, end = map(kernel.index, rows)
    if total <= most or most == 1:
        most = min(most, total)
        yield from ((row, most) for row in kernel.loop(*rows, most))
        return
    blocks = (end - begin + (most - 1)) // most
    shorter = (blocks * most - (end - begin)).minimum(blocks)
    middle = begin + (blocks - shorter) * most
    yield from ((row, most) for row in kernel.loop(begin, middle, most))
    for row in kernel.loop(middle, end, most - 1):
        yield kernel.index(row).minimum(end - (most - 1)), most - 1


def _can_join_steps(op: Product) -> bool:
    """Whether no input can overflow a 16-bit sum over two steps."""
    if op.scale is None or any(piece.width % 8 for piece in op.pieces):
        return False
    return bool(largest_sums_of_four(op.weight.T.astype(np.int16)).max() <= PAIR_LIMIT)


def _epilogue(kernel: Kernel, op: Product) -> Epilogue:
    if op.scale is None:
        return Epilogue(kernel, op, offset=op.bias.astype(float))
    zero_point, scale = op.zero_point - 128 * kernel.isa.signed_activations, op.scale.astype(float)
    return Epilogue(kernel, op, scale, op.bias - zero_point * op.weight.sum(0, np.int64) * scale)


def _packed(op: Product) -> Array:
    """(panels, steps, columns of a panel, inputs of a step). Zeros fill up each tap's last step."""
    per_step, parts, first = _STEP_BYTES // op.weight.itemsize, [], 0
    for piece in op.pieces:
        part = op.weight[first : (first := first + piece.taps * piece.width)]
        padding = [(0, 0), (0, -piece.width % per_step), (0, -op.width % PANEL)]
        part = np.pad(part.reshape(piece.taps, piece.width, -1), padding)
        parts.append(part.reshape(-1, per_step, part.shape[2] // PANEL, PANEL))
    return np.concatenate(parts).transpose(2, 0, 3, 1)
