"""The function that one operator becomes, and how it finds its data.

Shapes are constants in its code, and addresses are its arguments. So equal layers give the same
text, which is compiled once.
"""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from hvexport.kernels.emit.code import Code, Index, Value
from hvexport.kernels.emit.functions import Functions
from hvexport.kernels.emit.instruction_sets import InstructionSet
from hvexport.kernels.layout import ALIGNMENT, Layout
from hvexport.kernels.program import Rows
from hvexport.kernels.schedule import Task
from hvexport.kernels.weights import WeightsFile
from hvexport.runtime.tensor_spec import Array

PARAMETERS = (
    "ptr noalias %arena, ptr noalias readonly %weights, ptr noalias %tile, ptr noalias %work, "
    "ptr noalias readonly %arguments, i64 %begin, i64 %end"
)
"""As `Kernel` in `host/program.h` declares them."""

_LARGE_TENSOR_BYTES = 256 << 10

Address = Callable[[Index, Index], Value]
"""Takes a row and a tap."""


class Kernel(Code):
    """Computes the rows, columns or heads from `begin` to `end`, as its task is split."""

    def __init__(
        self,
        isa: InstructionSet,
        task: Task,
        layout: Layout,
        weights: WeightsFile,
        functions: Functions,
    ) -> None:
        super().__init__()
        self.isa, self.task, self.layout, self._weights = isa, task, layout, weights
        self.functions = functions
        self.begin, self.end = Value(self, "%begin", "i64"), Value(self, "%end", "i64")
        self.arguments: list[int] = []
        self.work_bytes = 0

    def rows(self) -> Iterator[Index]:
        return self.loop(self.begin, self.end)

    def constant(self, array: Array) -> Value:
        """The address of `array`, which goes into the weights file."""
        return self._pointer("%weights", self._weights.add(array))

    def floats(self, array: Array) -> Value:
        return self.constant(np.asarray(array, np.float32))

    def buffer(self, floats: int) -> Value:
        """Memory of this thread's own, until the kernel returns."""
        start = Value(self, "%work", "ptr") + self.work_bytes
        self.work_bytes += -(-4 * floats // ALIGNMENT) * ALIGNMENT
        return start

    def lookup(self, values: Array) -> Callable[[Index], Index]:
        """`values[index]`, by a multiplication if they are evenly spaced, or else from a table."""
        step = int(values[1] - values[0]) if len(values) > 1 else 0
        is_even, first = bool((np.diff(values) == step).all()), int(values[0])
        table = cache(lambda: self.constant(values.astype(np.int32)))

        def find(index: Index) -> Index:
            if isinstance(index, int):
                return int(values[index])
            if is_even:
                return index * step + first
            return self.load(table() + index * 4, "i32").convert("sext", "i64")

        return find

    def address(self, rows: Rows) -> Address:
        offsets, in_tile = self.layout.offsets(rows.starts), self.layout.is_in_tile(rows.starts)
        base = self._pointer("%tile" if in_tile else "%arena", int(offsets[0, 0]))
        offsets = offsets - offsets[0, 0]
        if (offsets == offsets[:, :1] + offsets[:1]).all():
            down, across = self.lookup(offsets[:, 0]), self.lookup(offsets[0])
            return lambda row, tap: base + down(row - self.begin if in_tile else row) + across(tap)
        anywhere = self.lookup(offsets.ravel())
        return lambda row, tap: base + anywhere(row * rows.taps + tap)

    def is_in_large_tensor(self, rows: Rows) -> bool:
        """Such rows have probably left the second-level cache, and are worth prefetching."""
        highest = int(rows.starts.max())
        if highest < 0 or self.layout.is_in_tile(rows.starts):
            return False
        return self.layout.program.owner(highest).bytes >= _LARGE_TENSOR_BYTES

    def _pointer(self, base: str, offset: int) -> Value:
        text = f"getelementptr i64, ptr %arguments, i64 {len(self.arguments)}"
        self.arguments.append(offset)
        slot = self.emit("ptr", 0, text, at_entry=True)
        loaded = self.emit("i64", 0, f"load i64, {slot}", at_entry=True)
        return self.emit("ptr", 0, f"getelementptr i8, ptr {base}, {loaded}", at_entry=True)
