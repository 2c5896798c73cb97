"""A tensor in a few numbers, by which it can be compared with another."""

from dataclasses import dataclass

import numpy as np

from hvexport.runtime.records import significant
from hvexport.runtime.sessions import Array

_SKETCH_SIZE = 32


@dataclass
class Sketch:
    """A tensor's values, given seeded signs and summed into a few bins (a count sketch).

    Every value is in a bin, and two sketches lie about as far apart as their tensors do.
    """

    norm: float
    bins: list[float]

    @classmethod
    def of(cls, tensor: Array) -> "Sketch":
        values = np.nan_to_num(tensor.astype(np.float64).ravel(), posinf=0, neginf=0)
        bins: Array = values
        if len(values) > _SKETCH_SIZE:
            draws = np.random.RandomState(0).randint(0, 2 * _SKETCH_SIZE, len(values), np.int32)
            bins = np.bincount(draws // 2, values * (1 - 2 * (draws % 2)), _SKETCH_SIZE)
        return cls(
            significant(np.square(values).sum() ** 0.5, 8),
            [significant(value, 8) for value in bins],
        )

    def distance(self, now: "Sketch") -> float:
        """An estimate of the relative error between the two tensors."""
        if len(now.bins) != len(self.bins):
            return np.inf
        return float(np.linalg.norm(np.subtract(now.bins, self.bins)) / (self.norm or 1))
