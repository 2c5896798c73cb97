"""A small typed layer over LLVM's text form, so that a kernel reads like a Python loop.

    for column, lanes in code.spans(width, 8):
        code.store(y + 4 * column, code.load(x + 4 * column, "float", lanes) * 2.0)

A `for` over `loop` or `spans` runs its body once in Python, and emits a loop around that code.
Vectors may have any number of lanes. LLVM splits or widens them to fit the registers.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Element = Literal["float", "i1", "i8", "i16", "i32", "i64", "ptr"]
BYTES: dict[Element, int] = {"float": 4, "i8": 1, "i16": 2, "i32": 4, "i64": 8}
_CACHE_LINE = 64


@dataclass(frozen=True, eq=False)
class Value:
    """A vector, or with 0 `lanes` a scalar. Adding to a pointer moves it by that many bytes."""

    code: Code
    name: str
    element: Element
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Value | float) -> Value:
        """A number becomes a constant of this value's type."""
        if isinstance(other, Value):
            return other
        return self.code.number(other, "i64" if self.element == "ptr" else self.element, self.lanes)

    def binary(self, of_floats: str, of_integers: str, other: Value | float) -> Value:
        instruction = f"{of_floats} contract" if self.element == "float" else of_integers
        text = f"{instruction} {self}, {self.like(other).name}"
        return self.code.emit(self.element, self.lanes, text)

    def __add__(self, other: Value | float) -> Value:
        if self.element == "ptr":
            return self.code.emit("ptr", 0, f"getelementptr i8, {self}, {self.like(other)}")
        return self.binary("fadd", "add", other)

    def __sub__(self, other: Value | float) -> Value:
        return self.binary("fsub", "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return self.binary("fmul", "mul", other)

    def __truediv__(self, other: Value | float) -> Value:
        return self.binary("fdiv", "udiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __lshift__(self, bits: int) -> Value:
        return self.binary("", "shl", bits)

    __radd__, __rmul__, __floordiv__ = __add__, __mul__, __truediv__

    def __lt__(self, other: Value | float) -> Value:
        compare = "fcmp olt" if self.element == "float" else "icmp slt"
        return self.code.emit("i1", self.lanes, f"{compare} {self}, {self.like(other).name}")

    def select(self, if_true: Value, if_false: Value) -> Value:
        text = f"select {self}, {if_true}, {if_false}"
        return self.code.emit(if_true.element, if_true.lanes, text)

    def maximum(self, other: Value | float) -> Value:
        """A NaN in `self` stays."""
        return (self < other).select(self.like(other), self)

    def minimum(self, other: Value | float) -> Value:
        return (self.like(other) < self).select(self.like(other), self)

    def convert(self, instruction: str, element: Element) -> Value:
        text = f"{instruction} {self} to {type_name(element, self.lanes)}"
        return self.code.emit(element, self.lanes, text)

    def reinterpret(self, element: Element) -> Value:
        lanes = self.lanes * BYTES[self.element] // BYTES[element]
        return self.code.emit(element, lanes, f"bitcast {self} to {type_name(element, lanes)}")

    def shuffle(self, order: Sequence[int], other: Value | None = None) -> Value:
        """Lanes by number. Those of `other`, which is zero by default, follow this value's."""
        mask = f"<{len(order)} x i32> <{', '.join(f'i32 {lane}' for lane in order)}>"
        text = f"shufflevector {self}, {other or self.like(0)}, {mask}"
        return self.code.emit(self.element, len(order), text)

    def resized(self, lanes: int, fill: float = 0) -> Value:
        """The first `lanes` lanes, or all of them followed by `fill`."""
        if lanes == self.lanes:
            return self
        return self.shuffle([min(lane, self.lanes) for lane in range(lanes)], self.like(fill))


Index = Value | int


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._initial, self._code = initial, initial.code
        self._slot = self._code.emit("ptr", 0, f"alloca {initial.type}", at_entry=True)
        self.value = initial

    @property
    def value(self) -> Value:
        return self._code.load(self._slot, self._initial.element, self._initial.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._code.store(self._slot, value)


class Code:
    """The body of one function."""

    def __init__(self) -> None:
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._names = 0

    def __str__(self) -> str:
        return "\n".join([*self._entry, *self._lines, "ret void"])

    def emit(self, element: Element, lanes: int, text: str, at_entry: bool = False) -> Value:
        value = Value(self, f"%{self._new_name()}", element, lanes)
        (self._entry if at_entry else self._lines).append(f"{value.name} = {text}")
        return value

    def number(self, number: float, element: Element = "i64", lanes: int = 0) -> Value:
        text = _float_literal(number) if element == "float" else str(int(number))
        return Value(self, f"splat ({element} {text})" if lanes else text, element, lanes)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.number(index)

    def load(self, address: Value, element: Element, lanes: int = 0) -> Value:
        return self.emit(element, lanes, f"load {type_name(element, lanes)}, {address}, align 1")

    def broadcast(self, address: Value, element: Element, lanes: int) -> Value:
        return self.load(address, element, 1).shuffle([0] * lanes)

    def store(self, address: Value, value: Value) -> None:
        self._lines.append(f"store {value}, {address}, align 1")

    def prefetch(self, address: Value, size: int = 1) -> None:
        """Into the second-level cache. An invalid address is harmless."""
        for line in range(0, size, _CACHE_LINE):
            self._lines.append(f"call void @llvm.prefetch({address + line}, i32 0, i32 2, i32 1)")

    def call(self, intrinsic: str, element: Element, lanes: int, *arguments: Value) -> Value:
        listed = ", ".join(map(str, arguments))
        return self.emit(element, lanes, f"call {type_name(element, lanes)} @{intrinsic}({listed})")

    def loop(self, start: Index, stop: Index, step: int = 1, unroll: int = 1) -> Iterator[Index]:
        """Like `range`. Up to `unroll` iterations with constant bounds are written out."""
        if isinstance(start, int) and isinstance(stop, int) and stop - start <= unroll * step:
            yield from range(start, stop, step)
            return
        counter = Variable(self.index(start))
        for index in self.while_below(counter, stop):
            yield index
            counter.value = index + step

    def while_below(self, counter: Variable, stop: Index) -> Iterator[Value]:
        """The body must advance `counter`."""
        test, body, after = (self._new_name() for _ in range(3))
        self._lines += [f"br label %{test}", f"{test}:"]
        index = counter.value
        more = index < stop
        self._lines += [f"br {more}, label %{body}, label %{after}", f"{body}:"]
        yield index
        self._lines += [f"br label %{test}", f"{after}:"]

    def spans(self, total: int, size: int, unroll: int = 1) -> Iterator[tuple[Index, int]]:
        """The start and length of each part of `size` in a loop, and then of the shorter rest."""
        whole = total - total % size
        for start in self.loop(0, whole, size, unroll):
            yield start, size
        if whole < total:
            yield whole, total - whole

    def _new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def type_name(element: Element, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _float_literal(number: float) -> str:
    """LLVM spells a float as the bits of the double that equals it."""
    (single,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", single).hex()
