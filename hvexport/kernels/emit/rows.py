"""Operators on each row alone: copies, elementwise functions, reductions and norms."""

from collections.abc import Callable

import numpy as np

from hvexport.kernels.emit.code import BYTES, Index, Value, Variable
from hvexport.kernels.emit.epilogue import Epilogue, element_of
from hvexport.kernels.emit.kernel import Kernel
from hvexport.kernels.program import Copy, Elementwise, Norm, Reduce

_Combine = Callable[[Value, Value], Value]


def elementwise(kernel: Kernel, op: Elementwise) -> None:
    epilogue = Epilogue(kernel, op)
    for row in kernel.rows():
        for column, lanes in kernel.spans(op.width, epilogue.lanes):
            epilogue.store(row, column, lanes, None)


def copy(kernel: Kernel, op: Copy) -> None:
    epilogue, sources = Epilogue(kernel, op), list(map(kernel.address, op.pieces))
    for row in kernel.rows():
        first = 0
        for piece, source in zip(op.pieces, sources, strict=True):
            element = element_of(kernel, piece)
            for tap in kernel.loop(0, piece.taps):
                start = source(row, tap)
                for column, lanes in kernel.spans(piece.width, epilogue.lanes):
                    x = kernel.load(start + column * BYTES[element], element, lanes)
                    epilogue.store(row, first + tap * piece.width + column, lanes, x)
            first += piece.taps * piece.width


def reduce(kernel: Kernel, op: Reduce) -> None:
    source, width = kernel.address(op.source), op.source.width

    def term(row: Index, column: Index, lanes: int) -> Value:
        return kernel.load(source(row, 0) + column * 4, "float", lanes)

    def index_of_largest(row: Index, column: Index, lanes: int) -> Value:
        own = kernel.load(indices + column * 4, "float", lanes)
        return (term(row, column, lanes) < largest(row, lanes)).select(own.like(width), own)

    if op.mode == "mean":
        results = _reduce_rows(kernel, width, term, lambda x: x * (1 / width))
    else:
        results = largest = _reduce_rows(kernel, width, term, lambda x: x, Value.maximum, -np.inf)
    if op.mode == "argmax":
        indices = kernel.floats(np.arange(width))
        results = _reduce_rows(kernel, width, index_of_largest, lambda x: x, Value.minimum, width)
    epilogue = Epilogue(kernel, op)
    for row in kernel.rows():
        epilogue.store(row, 0, 1, results(row, 1))


def norm(kernel: Kernel, op: Norm) -> None:
    """The variance has a pass of its own, so that a large mean does not cancel it."""
    source, epilogue = kernel.address(op.source), Epilogue(kernel, op)

    def value(row: Index, column: Index, lanes: int) -> Value:
        return kernel.load(source(row, 0) + column * 4, "float", lanes)

    def square(row: Index, column: Index, lanes: int) -> Value:
        deviation = value(row, column, lanes) - mean(row, lanes)
        return deviation * deviation

    def inverse_deviation(total: Value) -> Value:
        return 1 / kernel.functions.sqrt(total * (1 / op.width) + op.epsilon)

    mean = _reduce_rows(kernel, op.width, value, lambda total: total * (1 / op.width))
    gain = _reduce_rows(kernel, op.width, square, inverse_deviation)
    for row in kernel.rows():
        for column, lanes in kernel.spans(op.width, epilogue.lanes):
            x = (value(row, column, lanes) - mean(row, lanes)) * gain(row, lanes)
            epilogue.store(row, column, lanes, x)


def _reduce_rows(
    kernel: Kernel,
    width: int,
    term: Callable[[Index, Index, int], Value],
    finish: Callable[[Value], Value],
    combine: _Combine = Value.__add__,
    neutral: float = -0.0,
) -> Callable[[Index, int], Value]:
    """Combines the terms of each row of the tile. Returns a reader that broadcasts a row's result.

    Each row first becomes one vector. Then as many rows as there are lanes are finished together,
    so that the shuffles and the square root are shared.
    """
    lanes = kernel.isa.lanes
    chunk = lanes * (4 if width >= 16 * lanes else 2 if width >= 4 * lanes else 1)
    room = kernel.task.largest + lanes
    partial, results = kernel.buffer(room * lanes), kernel.buffer(room)
    for row in kernel.rows():
        total = Variable(kernel.number(neutral, "float", chunk))
        for column, count in kernel.spans(width, chunk, unroll=4):
            total.value = combine(term(row, column, count).resized(chunk, neutral), total.value)
        x = total.value
        while x.lanes > lanes:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        kernel.store(partial + (row - kernel.begin) * (4 * lanes), x)
    for row in kernel.loop(0, kernel.end - kernel.begin, lanes):
        vectors = [
            kernel.load(partial + (row + n) * (4 * lanes), "float", lanes) for n in range(lanes)
        ]
        while half := len(vectors) // 2:
            vectors = [combine(*exchange(vectors[n], vectors[n + half], half)) for n in range(half)]
        kernel.store(results + row * 4, finish(vectors[0]))
    return lambda row, count: kernel.broadcast(results + (row - kernel.begin) * 4, "float", count)


def exchange(first: Value, second: Value, distance: int) -> tuple[Value, Value]:
    """A step of a transpose: swaps odd groups of `distance` lanes for the other's even ones."""
    lanes = range(first.lanes)
    low = [first.lanes + lane - distance if lane & distance else lane for lane in lanes]
    return first.shuffle(low, second), first.shuffle([lane + distance for lane in low], second)
