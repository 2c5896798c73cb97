"""The name, shape and type of a model's input or output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = dict[str, Array]
"""Inputs or outputs, by name."""
Run = Callable[[Feeds], Feeds]

Dim = TypeVar("Dim", bound=int | str, covariant=True)


@dataclass(frozen=True)
class TensorSpec(Generic[Dim]):
    """A dynamic axis is a name, such as `batch`. `dtype` is NumPy's name."""

    name: str
    shape: tuple[Dim, ...]
    dtype: str = "float32"
    batched: bool = True
    """Whether the first axis is the batch."""

    @property
    def is_image(self) -> bool:
        """Whether it has channels, height and width, in whatever order."""
        return len(self.shape) - self.batched == 3

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


InputSpec = TensorSpec[int]
"""An input at the sizes with which a model is traced or fed."""


def converts_exactly(array: np.ndarray, dtype: "np.dtype[Any]") -> bool:
    """Whether `array` can safely be cast to `dtype`.

    Floats may be rounded, but integers must not overflow. Wider integers never convert to uint8,
    since 16-bit pixels have another scale even when their values fit.
    """
    if array.dtype.kind != dtype.kind:
        return False
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return True
    return dtype != np.uint8 and np.array_equal(array.astype(dtype), array)
