"""Attention, with a query in each lane, so that the softmax needs no shuffle at any head size."""

from collections.abc import Iterator

import numpy as np

from hvexport.kernels.emit.code import Index, Value, Variable
from hvexport.kernels.emit.functions import LOG2_E
from hvexport.kernels.emit.kernel import Kernel
from hvexport.kernels.emit.products import PANEL, Accumulators, block_rows
from hvexport.kernels.emit.rows import exchange
from hvexport.kernels.program import Attention
from hvexport.kernels.schedule import QUERY_UNIT
from hvexport.runtime.tensor_spec import Array

_LOWEST_POWER = -100  # low enough to add nothing, and high enough to give no subnormal product


def attention(kernel: Kernel, op: Attention) -> None:
    steps, queries = _Steps(kernel, op), op.query.taps
    units, whole = -(-queries // QUERY_UNIT), queries - queries % steps.block
    for unit in kernel.loop(kernel.begin, kernel.end):
        head = unit // units
        first = kernel.index(unit - head * units) * QUERY_UNIT
        stop = first + QUERY_UNIT
        if whole:
            for query in kernel.loop(first, stop.minimum(whole), steps.block):
                steps.run(head, query, steps.block)
        if whole < queries:
            for _ in kernel.loop(whole, stop.minimum(whole + 1)):  # only a head's last unit
                steps.run(head, whole, queries - whole)


class _Steps:
    """Computes a block of one head's queries. Its buffers have a column for each of them."""

    def __init__(self, kernel: Kernel, op: Attention) -> None:
        self.kernel, self.op, self.lanes = kernel, op, kernel.isa.lanes
        self.block = kernel.isa.block_vectors * self.lanes
        self.query, self.key, self.value = map(kernel.address, op.operands)
        self.destination = kernel.address(op.destination)
        self.channels = kernel.buffer((max(op.query.width, op.value.width) + 8) * self.block)
        """The queries, and later the results, with a row for each channel."""
        self.scores = kernel.buffer(op.key.taps * self.block)
        self.biases = None if op.biases is None else kernel.floats(_packed(op.biases))
        self.bias_index = kernel.lookup(op.bias_index)

    def run(self, head: Index, first: Index, count: int) -> None:
        vectors = -(-count // self.lanes)
        self._load_queries(head, first, count)
        shares = self._softmax(head, self._score(head, first, vectors))
        self._weigh_values(head, shares)
        self._store_results(head, first, count)

    def _load_queries(self, head: Index, first: Index, count: int) -> None:
        kernel, side = self.kernel, self._side(self.op.query.width)
        for query, queries in kernel.spans(count, side):
            starts = [self.query(head, first + query + n) for n in range(queries)]
            for channel, width in kernel.spans(self.op.query.width, side):
                rows = [kernel.load(x + channel * 4, "float", width).resized(side) for x in starts]
                for n, x in enumerate(_transposed(rows)[:width]):
                    place = self._at(self.channels, channel + n, query)
                    kernel.store(place, x * (self.op.scale * LOG2_E))

    def _score(self, head: Index, first: Index, vectors: int) -> list[Variable]:
        """Fills `scores`, as powers of 2. Returns each query's highest."""
        kernel, keys = self.kernel, self.op.key.taps
        highest = [Variable(kernel.number(-np.inf, "float", self.lanes)) for _ in range(vectors)]
        for key, count in self._row_blocks(keys, vectors):
            biases = [
                [self._bias(head, first, n * self.lanes, key + k) for n in range(vectors)]
                for k in range(count)
            ]
            sums = Accumulators(kernel, biases)
            starts = [self.key(head, key + k) for k in range(count)]
            for channel in kernel.loop(0, self.op.key.width):
                queries = self._vectors(self.channels, channel, vectors)
                sums.add(([start + channel * 4 for start in starts], queries))
            sums.save(self._at(self.scores, key, 0), self.block)
            for _, column, x in sums.values():
                top = highest[column // self.lanes]
                top.value = top.value.maximum(x)
        return highest

    def _softmax(self, head: Index, highest: list[Variable]) -> list[Value]:
        """Leaves the division for later, and returns the factor that each query then needs."""
        kernel = self.kernel
        totals = [Variable(top.value.like(0)) for top in highest]
        for key in kernel.loop(0, self.op.key.taps):
            self._prefetch(head, key)  # this loop leaves the memory idle
            for n, x in enumerate(self._vectors(self.scores, key, len(totals))):
                power = kernel.functions.exp2((x - highest[n].value).maximum(_LOWEST_POWER))
                kernel.store(self._at(self.scores, key, n * self.lanes), power)
                totals[n].value += power
        return [1 / total.value for total in totals]

    def _weigh_values(self, head: Index, shares: list[Value]) -> None:
        kernel = self.kernel
        for channel, count in self._row_blocks(self.op.value.width, len(shares)):
            sums = Accumulators.zeros(kernel, count, len(shares))
            for key in kernel.loop(0, self.op.key.taps):
                start = self.value(head, key) + channel * 4
                powers = self._vectors(self.scores, key, len(shares))
                sums.add(([start + 4 * n for n in range(count)], powers))
            for n, column, x in sums.values():
                place = self._at(self.channels, channel + n, column)
                kernel.store(place, x * shares[column // self.lanes])

    def _store_results(self, head: Index, first: Index, count: int) -> None:
        kernel, side = self.kernel, self._side(self.op.value.width)
        for query, queries in kernel.spans(count, side):
            starts = [self.destination(head, first + query + n) for n in range(queries)]
            for channel, width in kernel.spans(self.op.value.width, side):
                places = (self._at(self.channels, channel + n, query) for n in range(width))
                rows = [kernel.load(place, "float", side) for place in places]
                for start, x in zip(starts, _transposed(rows), strict=False):
                    kernel.store(start + channel * 4, x.resized(width))

    def _prefetch(self, head: Index, token: Index) -> None:
        """The place for one token's result, and that token's operands in the next head."""
        kernel, op = self.kernel, self.op
        if op.query.taps == op.key.taps and kernel.is_in_large_tensor(op.key):
            following = kernel.index(head + 1).minimum(op.rows - 1)
            for address, rows in zip((self.query, self.key, self.value), op.operands, strict=True):
                kernel.prefetch(address(following, token), 4 * rows.width)
            kernel.prefetch(self.destination(head, token), 4 * op.value.width)

    def _bias(self, head: Index, first: Index, column: int, key: Index) -> Value:
        kernel, keys = self.kernel, self.op.key.taps
        if self.biases is None:
            return kernel.number(0, "float", self.lanes)
        panels = -(-self.op.query.taps // PANEL)
        panel = self.bias_index(head) * panels + first // PANEL + column // PANEL
        place = self.biases + ((panel * keys + key) * PANEL + column % PANEL) * 4
        return kernel.load(place, "float", self.lanes)

    def _row_blocks(self, total: int, vectors: int) -> Iterator[tuple[Index, int]]:
        """Blocks of nearly equal size, since a very short one would leave the pipelines idle."""
        blocks = -(-total // block_rows(self.kernel, vectors))
        return self.kernel.spans(total, -(-total // blocks))

    def _side(self, width: int) -> int:
        """The size of the squares that are transposed."""
        return 4 if width <= 4 else min(self.lanes, 8)

    def _at(self, buffer: Value, row: Index, column: Index) -> Value:
        return buffer + (row * self.block + column) * 4

    def _vectors(self, buffer: Value, row: Index, count: int) -> list[Value]:
        places = (self._at(buffer, row, n * self.lanes) for n in range(count))
        return [self.kernel.load(place, "float", self.lanes) for place in places]


def _transposed(rows: list[Value]) -> list[Value]:
    """Zeros fill up the rows to a square."""
    side = rows[0].lanes
    rows = rows + [rows[0].like(0)] * (side - len(rows))
    for distance in (1 << bit for bit in range(side.bit_length() - 1)):
        for n in (n for n in range(side) if not n & distance):
            rows[n], rows[n + distance] = exchange(rows[n], rows[n + distance], distance)
    return rows


def _packed(biases: Array) -> Array:
    """(biases, panels of queries, keys, queries of a panel), as powers of 2."""
    # A mask of the lowest float must stay finite.
    powers = np.where(np.isfinite(biases), biases.clip(-1e37, 1e37), biases) * np.float32(LOG2_E)
    padded = np.pad(powers, [(0, 0), (0, -biases.shape[1] % PANEL), (0, 0)])
    return padded.reshape(len(biases), -1, PANEL, biases.shape[2]).transpose(0, 1, 3, 2)
