"""The compiler's own form of a model: a few operators on rows of channels.

Every element of every tensor has an id, counted through the whole program. An operator reads rows
by the ids at which they start. So a transpose, a window partition, a roll or a convolution's
neighbours are only other ids, and nothing moves in memory. A negative id stands for padding.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np

from hvexport.runtime.tensor_spec import Array

ElementType = Literal["float", "uint8", "quantized", "int32", "int64"]
"""`quantized` is 8 bits too, but signed or unsigned as the instruction set's dot product needs.

The wider integers are only for outputs. Until then, an index is a float.
"""
_ITEM_BYTES = {"float": 4, "uint8": 1, "quantized": 1, "int32": 4, "int64": 8}


@dataclass(eq=False)
class Tensor:
    """A dense matrix whose elements have the ids from `base` on."""

    base: int
    rows: int
    width: int
    type: ElementType = "float"
    constant: Array | None = None

    @property
    def size(self) -> int:
        return self.rows * self.width

    @property
    def item_bytes(self) -> int:
        return _ITEM_BYTES[self.type]

    @property
    def bytes(self) -> int:
        return self.size * self.item_bytes

    @property
    def row_starts(self) -> Array:
        return np.arange(self.base, self.base + self.size, self.width)[:, None]

    @property
    def ids(self) -> Array:
        return np.arange(self.base, self.base + self.size).reshape(self.rows, self.width)


@dataclass(frozen=True, eq=False)
class Rows:
    """For each row of an operator, `taps` runs of `width` elements: `starts` is (rows, taps)."""

    starts: Array
    width: int

    @property
    def taps(self) -> int:
        return int(self.starts.shape[1])


@dataclass(frozen=True, eq=False)
class Result:
    """In an epilogue, what the operator itself computed."""


@dataclass(frozen=True, eq=False)
class Load:
    """Another tensor's values. A width of 1 is broadcast along the row."""

    rows: Rows


@dataclass(frozen=True, eq=False)
class Constant:
    """One value, or one for each channel."""

    values: Array


@dataclass(frozen=True, eq=False)
class Apply:
    """One of the functions that `emit/functions.py` and the interpreter both define."""

    function: str
    arguments: tuple[Expression, ...]


Expression = Result | Load | Constant | Apply


@dataclass(eq=False, kw_only=True)
class Operator:
    """Computes `rows` x `width` values, and stores elementwise functions of them: its epilogue."""

    rows: int
    width: int
    module: str = ""
    outputs: dict[Tensor, Expression] = field(default_factory=dict)

    @property
    def operands(self) -> list[Rows]:
        """What it reads, apart from its epilogue."""
        return []

    @property
    def reads(self) -> list[Rows]:
        loads = [part.rows for part in expressions_in(self) if isinstance(part, Load)]
        return self.operands + loads


@dataclass(eq=False, kw_only=True)
class Elementwise(Operator):
    """An epilogue alone."""


@dataclass(eq=False, kw_only=True)
class Copy(Operator):
    """Lays its pieces side by side."""

    pieces: list[Rows]

    @property
    def operands(self) -> list[Rows]:
        return self.pieces


@dataclass(eq=False, kw_only=True)
class Product(Copy):
    """The pieces, side by side, times constant weights: a Linear, or a convolution by its taps.

    With int8 `weight`, the result is `(input - zero_point) @ weight * scale + bias`.
    """

    weight: Array  # (inputs, width)
    bias: Array
    scale: Array | None = None
    zero_point: int = 0


@dataclass(eq=False, kw_only=True)
class BatchedProduct(Operator):
    """A product of two computed tensors. Each row of `right` lists the rows of one matrix."""

    left: Rows
    right: Rows

    @property
    def operands(self) -> list[Rows]:
        return [self.left, self.right]


@dataclass(eq=False, kw_only=True)
class Depthwise(Operator):
    """A depthwise convolution on `run` neighbouring outputs at a time, which share their loads.

    `source` has a row for each run. Its taps are the kernel's rows times the columns that it spans.
    """

    source: Rows
    weight: Array  # (kernel height, kernel width, channels)
    bias: Array
    run: int
    stride: int
    dilation: int

    @property
    def operands(self) -> list[Rows]:
        return [self.source]


@dataclass(eq=False, kw_only=True)
class Pool(Operator):
    """Combines each row's taps, channel by channel: a pool, a resize, or a mean over positions."""

    source: Rows
    mode: Literal["mean", "variance", "max", "weighted"]
    weights: Array | None = None  # (rows, taps)

    @property
    def operands(self) -> list[Rows]:
        return [self.source]


@dataclass(eq=False, kw_only=True)
class Reduce(Operator):
    """One value from the channels of each row. `argmax` takes the first of equal values."""

    source: Rows
    mode: Literal["mean", "max", "argmax"]

    @property
    def operands(self) -> list[Rows]:
        return [self.source]


@dataclass(eq=False, kw_only=True)
class Norm(Operator):
    """Gives each row a mean of 0 and a variance of 1."""

    source: Rows
    epsilon: float

    @property
    def operands(self) -> list[Rows]:
        return [self.source]


@dataclass(eq=False, kw_only=True)
class Attention(Operator):
    """`softmax(query @ key.T * scale + bias) @ value`, for each head of each window.

    Its operands have a row for each such head, and a tap for each token. It has no epilogue, and
    writes each query's result at the id in `destination`.
    """

    query: Rows
    key: Rows
    value: Rows
    destination: Rows
    scale: float
    biases: Array | None  # (distinct biases, queries, keys)
    bias_index: Array

    @property
    def operands(self) -> list[Rows]:
        return [self.query, self.key, self.value]


@dataclass(frozen=True)
class Port:
    """An input or an output. If `batched`, the program runs once for each sample."""

    name: str
    tensor: Tensor
    shape: tuple[int, ...]
    batched: bool

    @property
    def dtype(self) -> str:
        return "float32" if self.tensor.type == "float" else self.tensor.type


@dataclass
class Program:
    operators: list[Operator] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    paddings: list[tuple[ElementType, float]] = field(default_factory=list)
    """The value for which the id -1 - n stands."""

    def new_tensor(
        self, rows: int, width: int, type: ElementType = "float", constant: Array | None = None
    ) -> Tensor:
        # An unused id between tensors keeps a run of consecutive ids within one of them.
        base = self.tensors[-1].base + self.tensors[-1].size + 1 if self.tensors else 0
        self.tensors.append(Tensor(base, rows, width, type, constant))
        return self.tensors[-1]

    def padding_id(self, value: float, type: ElementType = "float") -> int:
        if (type, value) not in self.paddings:
            self.paddings.append((type, value))
        return -1 - self.paddings.index((type, value))

    def owner(self, id: int) -> Tensor:
        return self.tensors[bisect_right(self.tensors, id, key=lambda tensor: tensor.base) - 1]

    def owners(self, ids: Array) -> list[Tensor]:
        found, rest = [], ids[ids >= 0]
        while rest.size:
            found.append(self.owner(int(rest.min())))
            rest = rest[rest >= found[-1].base + found[-1].size]
        return found

    def type_of(self, ids: Array) -> ElementType:
        highest = int(ids.max())
        return self.owner(highest).type if highest >= 0 else self.paddings[-1 - highest][0]

    def aligned_source(self, rows: Rows) -> Tensor | None:
        """The tensor, if row n of `rows` lies within its row n, for each of its rows."""
        first, last = int(rows.starts[0].min()), int(rows.starts[0].max())
        tensor = self.owner(max(first, 0))
        within = tensor.base <= first and last - tensor.base + rows.width <= tensor.width
        if not within or tensor.rows != len(rows.starts):
            return None
        return tensor if (np.diff(rows.starts, axis=0) == tensor.width).all() else None

    @cached_property
    def is_quantized(self) -> bool:
        return any(tensor.type == "quantized" for tensor in self.tensors)


def expressions_in(operator: Operator) -> Iterator[Expression]:
    """Each part of an operator's epilogue, once."""
    seen, pending = set(), list(operator.outputs.values())
    while pending:
        if (part := pending.pop()) not in seen:
            seen.add(part)
            yield part
            pending += part.arguments if isinstance(part, Apply) else ()
