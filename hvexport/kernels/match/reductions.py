"""Means, maxima, norms, pools and resizes, over channels or over positions."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import gcd, prod
from typing import Literal

import numpy as np

from hvexport.kernels.match.builder import (
    Builder,
    Ids,
    run_width,
    storage_order,
    stored_columns,
    stored_rows,
)
from hvexport.kernels.match.elementwise import apply
from hvexport.kernels.program import Norm, Pool, Reduce, Rows
from hvexport.runtime.tensor_spec import Array

Mode = Literal["mean", "max"]

_LONGEST_ROW = 8192  # a longer one is a whole feature map, which threads should share
_MOST_PARTS, _SHORTEST_PART = 16, 48


def reduce(builder: Builder, x: Ids, axes: Sequence[int], mode: Mode) -> Ids:
    """The reduced axes stay, with a size of 1."""
    matrix, restore = _split_axes(x, axes)
    matrix = matrix[:, stored_columns(matrix)]
    run = run_width(matrix)
    if run < matrix.shape[1] or run > _LONGEST_ROW:
        (matrix,) = _partial_results(builder, matrix, [mode])
    if matrix.shape[1] == 1:
        result = matrix
    elif run_width(matrix) >= run_width(matrix.T):
        matrix, inverse = stored_rows(matrix)
        result = builder.add(
            Reduce(rows=len(matrix), width=1, source=builder.rows(matrix), mode=mode)
        )[inverse]
    else:
        result = _pool(builder, matrix, np.arange(matrix.shape[1])[None], mode)
    return restore(result.reshape(-1, *[1] * len(axes)))


def argmax(builder: Builder, x: Ids, axis: int) -> Ids:
    """The axis stays, with a size of 1."""
    matrix, restore = _split_axes(x, [axis])
    search = Reduce(rows=len(matrix), width=1, source=builder.rows(matrix), mode="argmax")
    return restore(builder.add(search))


def normalise(builder: Builder, x: Ids, axes: Sequence[int], epsilon: float) -> Ids:
    """A layer norm, a group norm or an instance norm, without its scale and shift."""
    matrix, restore = _split_axes(x, axes)
    columns = stored_columns(matrix)
    matrix, f = matrix[:, columns], partial(apply, builder)
    if matrix.shape[1] <= _LONGEST_ROW and matrix.shape[1] <= 16 * run_width(matrix):
        matrix, inverse = stored_rows(matrix)
        norm = Norm(
            rows=len(matrix), width=len(columns), source=builder.rows(matrix), epsilon=epsilon
        )
        result = builder.add(norm)[inverse]
    else:
        # Each group's few partial results become one row, so that one phase finishes them all.
        means, variances = map(
            builder.copy, _partial_results(builder, matrix, ["mean", "variance"])
        )
        mean = reduce(builder, means, [1], "mean")
        spread = f("subtract", means, mean)
        variance = reduce(builder, f("add", variances, f("multiply", spread, spread)), [1], "mean")
        gain = f("divide", 1, f("sqrt", f("add", variance, epsilon)))
        result = f("multiply", f("subtract", matrix, mean), gain)
    return restore(result[:, np.argsort(columns)].reshape(-1, *(x.shape[axis] for axis in axes)))


def softmax(builder: Builder, x: Ids, axis: int) -> Ids:
    f = partial(apply, builder)
    powers = f("exp", f("subtract", x, reduce(builder, x, [axis], "max")))
    total = f("multiply", reduce(builder, powers, [axis], "mean"), x.shape[axis])
    return f("multiply", powers, f("divide", 1, total))


def resample(builder: Builder, x: Ids, weights: Mapping[int, Array], is_max: bool = False) -> Ids:
    """Along each axis, a matrix of (new size, old size) gives each output's weights."""
    taps, factors = np.zeros((1, 1), int), np.ones((1, 1), np.float32)
    for matrix in weights.values():
        count = max(int(np.count_nonzero(matrix, 1).max()), 1)
        own = np.argsort(matrix == 0, 1, kind="stable")[:, :count]
        own_factors = np.take_along_axis(matrix, own, 1)
        own = np.where(own_factors != 0, own, own[:, :1])  # a short window repeats its first tap
        shape = (len(taps) * len(own), -1)
        taps = (taps[:, None, :, None] * matrix.shape[1] + own[:, None]).reshape(shape)
        factors = (factors[:, None, :, None] * own_factors[:, None]).reshape(shape)
    matrix, restore = _split_axes(x, list(weights))
    if taps.shape[1] == 1 and (factors == 1).all():
        result = matrix[:, taps[:, 0]]
    elif is_max or np.allclose(factors, 1 / taps.shape[1], rtol=1e-6, atol=0):
        result = _pool(builder, matrix, taps, "max" if is_max else "mean")
    else:
        result = _pool(builder, matrix, taps, "weighted", factors)
    return restore(result.reshape(-1, *map(len, weights.values())))


def resample_to_planes(builder: Builder, x: Ids, weights: Mapping[int, Array]) -> Ids:
    """Resizes a feature map into NCHW order, which it transposes before its height has grown."""
    wide = resample(builder, x, {3: weights[3]})
    planes = builder.copy(wide.reshape(-1, wide.shape[3])).reshape(wide.shape)
    return resample(builder, planes, {2: weights[2]})


def _split_axes(x: Ids, axes: Sequence[int]) -> tuple[Ids, Callable[[Ids], Ids]]:
    """A matrix with a column for each position along `axes`, and the way back to the axes of `x`.

    Its rows are in their stored order. The way back takes (rows, *new sizes along `axes`).
    """
    chosen = [axis % x.ndim for axis in axes]
    kept = [axis for axis in storage_order(x) if axis not in chosen]
    sizes = [x.shape[axis] for axis in kept]

    def restore(result: Ids) -> Ids:
        return result.reshape(*sizes, *result.shape[1:]).transpose(*np.argsort(kept + chosen))

    return x.transpose(kept + chosen).reshape(prod(sizes), -1), restore


def _pool(
    builder: Builder,
    matrix: Ids,
    taps: Array,
    mode: Literal["mean", "variance", "max", "weighted"],
    factors: Array | None = None,
) -> Ids:
    """Column n of the result combines the columns `taps[n]`. Each channel is a row."""
    width = run_width(matrix.T)
    starts = matrix[::width][:, taps].reshape(-1, taps.shape[1])
    weights = None if factors is None else np.tile(factors, (len(matrix) // width, 1))
    pool = Pool(
        rows=len(starts), width=width, source=Rows(starts, width), mode=mode, weights=weights
    )
    return builder.add(pool).reshape(-1, len(taps), width).transpose(0, 2, 1).reshape(-1, len(taps))


def _partial_results(
    builder: Builder, matrix: Ids, modes: Sequence[Literal["mean", "variance", "max"]]
) -> list[Ids]:
    """Reduces each row over a few equal parts of its positions, and leaves any channels apart."""
    channels = gcd(run_width(matrix), builder.program.owner(int(matrix.max())).width)
    positions = matrix.shape[1] // channels
    counts = range(1, min(_MOST_PARTS, max(positions // _SHORTEST_PART, 1)) + 1)
    # An even number of parts suits the usual thread counts.
    parts = max((n for n in counts if positions % n == 0), key=lambda n: (n % 2 == 0, n))
    by_channel = matrix.reshape(len(matrix), positions, channels).transpose(0, 2, 1)
    taps = np.arange(positions).reshape(parts, -1)
    results = (_pool(builder, by_channel.reshape(-1, positions), taps, mode) for mode in modes)
    return [
        r.reshape(len(matrix), channels, parts).transpose(0, 2, 1).reshape(len(matrix), -1)
        for r in results
    ]
