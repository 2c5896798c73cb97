"""Pairs up the queries of two runs of a DETR-style detector.

RT-DETR and two-stage Deformable DETR choose their queries by a top-k. A tie or a rounding error
then changes their order, which has no meaning.
"""

from collections.abc import Sequence

import numpy as np

from hvexport.runtime.tensor_spec import Array


def query_order(got: Sequence[Array], expected: Sequence[Array]) -> Array:
    """For each expected query, the row of `got` that is most like it. No row is used twice.

    Each sequence holds one image's boxes and scores, with a row for each query.
    """
    distances = np.sum(list(map(_distances, got, expected)), 0)
    order = np.arange(len(distances))
    moved = np.flatnonzero(distances.diagonal() > distances.min(1))
    rows, columns = set(moved.tolist()), set(moved.tolist())
    closest = np.divmod(np.argsort(distances[np.ix_(moved, moved)], axis=None), max(len(moved), 1))
    for row, column in zip(*(moved[own].tolist() for own in closest), strict=True):
        if row in rows and column in columns:
            order[column] = row
            rows.remove(row)
            columns.remove(column)
    return order


def _distances(got: Array, expected: Array) -> Array:
    """The squared distance of each pair of rows, relative to how much the expected rows vary."""
    own, other = (np.nan_to_num(x, posinf=0, neginf=0) for x in (got, expected))
    own, other = own - other.mean(0), other - other.mean(0)
    products = np.einsum("ik,jk->ij", own, other)
    squares = np.square(own).sum(1)[:, None] + np.square(other).sum(1) - 2 * products
    return np.asarray(squares / (np.square(other).sum(1).mean() + 1e-30))
