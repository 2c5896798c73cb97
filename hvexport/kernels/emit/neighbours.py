"""Operators that combine several rows, channel by channel: depthwise convolutions and pools."""

from collections.abc import Callable

import numpy as np

from hvexport.kernels.emit.code import Index, Value, Variable
from hvexport.kernels.emit.epilogue import Epilogue
from hvexport.kernels.emit.kernel import Kernel
from hvexport.kernels.emit.products import PANEL
from hvexport.kernels.program import Depthwise, Pool

_DEPTHWISE_COLUMNS, _RUNS_AHEAD = 64, 2


def depthwise(kernel: Kernel, op: Depthwise) -> None:
    """Each input vector is loaded once, for all the outputs of a run that it contributes to."""
    height, width, _ = op.weight.shape
    span, source = op.source.taps // height, kernel.address(op.source)
    padded = np.pad(op.weight.reshape(height * width, -1), [(0, 0), (0, -op.width % PANEL)])
    weights = kernel.floats(padded.reshape(height * width, -1, PANEL).transpose(1, 0, 2))
    epilogue = Epilogue(kernel, op, offset=op.bias.astype(float))
    buffer = kernel.buffer(kernel.task.largest * _DEPTHWISE_COLUMNS)

    def convolve(run: Index, channel: Index, lanes: int) -> list[Variable]:
        sums = [Variable(kernel.number(0, "float", lanes)) for _ in range(op.run)]
        panel = weights + (channel // PANEL * (height * width - 1) * PANEL + channel) * 4
        for y in kernel.loop(0, height):
            starts = (panel + (y * width + x) * PANEL * 4 for x in range(width))
            taps = [kernel.load(start, "float", lanes) for start in starts]
            for column in range(span):
                pixel = kernel.load(source(run, y * span + column) + channel * 4, "float", lanes)
                for output, total in enumerate(sums):
                    x, between = divmod(column - output * op.stride, op.dilation)
                    if 0 <= x < width and not between:
                        total.value += pixel * taps[x]
        return sums

    def prefetch(run: Index, channel: Index) -> None:
        """Only the end of the kernel's last row, since earlier runs have read the rest."""
        later = kernel.index(run + _RUNS_AHEAD).minimum(len(op.source.starts) - 1)
        for tap in range(op.source.taps - min(op.run * op.stride, span), op.source.taps):
            kernel.prefetch(source(later, tap) + channel * 4)

    for first, columns in kernel.spans(op.width, _DEPTHWISE_COLUMNS):
        for run in kernel.loop(kernel.begin // op.run, kernel.end // op.run):
            results = buffer + (run * op.run - kernel.begin) * (_DEPTHWISE_COLUMNS * 4)
            for column, lanes in kernel.spans(columns, kernel.isa.lanes):
                if kernel.is_in_large_tensor(op.source):
                    prefetch(run, first + column)
                for output, total in enumerate(convolve(run, first + column, lanes)):
                    kernel.store(results + (output * _DEPTHWISE_COLUMNS + column) * 4, total.value)
        epilogue.store_block((kernel.begin, kernel.end), first, columns, buffer, _DEPTHWISE_COLUMNS)


def pool(kernel: Kernel, op: Pool) -> None:
    source, taps, epilogue = kernel.address(op.source), op.source.taps, Epilogue(kernel, op)
    weights = None if op.weights is None else kernel.floats(op.weights)

    def combine(row: Index, column: Index, lanes: int) -> Value:
        def fold(initial: float, step: Callable[[Value, Value, Index], Value]) -> Value:
            total = Variable(kernel.number(initial, "float", lanes))
            for tap in kernel.loop(0, taps, unroll=4):
                x = kernel.load(source(row, tap) + column * 4, "float", lanes)
                total.value = step(total.value, x, tap)
            return total.value

        def weight(tap: Index) -> Value:
            assert weights is not None
            return kernel.broadcast(weights + (row * taps + tap) * 4, "float", lanes)

        if op.mode == "weighted":
            return fold(0, lambda total, x, tap: total + x * weight(tap))
        if op.mode == "max":
            return fold(-np.inf, lambda total, x, _: x.maximum(total))
        mean = fold(0, lambda total, x, _: total + x) * (1 / taps)
        if op.mode == "mean":
            return mean
        return fold(0, lambda total, x, _: total + (x - mean) * (x - mean)) * (1 / taps)

    for row in kernel.rows():
        for column, lanes in kernel.spans(op.width, epilogue.lanes):
            epilogue.store(row, column, lanes, combine(row, column, lanes))
