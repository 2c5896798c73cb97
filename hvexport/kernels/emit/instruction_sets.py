"""All that differs between CPUs: a row of this table, and its 8-bit dot product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from hvexport.kernels.emit.code import Value

Steps = Sequence[tuple[Value, Value]]
"""For each step, four activations and four weights in each 32-bit lane."""
DotProduct = Callable[[Value, Steps], Value]
"""Adds the products of the steps to the 32-bit sums."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    """As `host/cpu.c` knows it."""
    architecture: str
    features: str
    lanes: int
    """The floats in a vector register."""
    registers: int
    block_vectors: int
    """How many vectors of columns a product computes at a time."""
    dot: DotProduct
    dot_registers: int = 0
    """The registers that `dot` needs for itself."""
    signed_activations: bool = False
    """Whether `dot` takes signed activations, which are then stored less 128."""
    joins_steps: bool = False
    """Whether `dot` is faster on two steps at once, which it adds in 16 bits."""


_MULTIPLY_ADDS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


def _pmaddubsw(sums: Value, steps: Steps) -> Value:
    """The 16-bit sums cannot overflow, because rounding bounds the weights that share one."""
    call, lanes, (of_bytes, of_words) = sums.code.call, sums.lanes, _MULTIPLY_ADDS[sums.lanes]
    pairs = reduce(add, (call(of_bytes, "i16", 2 * lanes, *step) for step in steps))
    return sums + call(of_words, "i32", lanes, pairs, pairs.like(1))


def _vpdpbusd(sums: Value, steps: Steps) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"  # with AVX-VNNI too
    return sums.code.call(name, "i32", sums.lanes, sums, *steps[0])


def _smull(sums: Value, steps: Steps) -> Value:
    products = reduce(add, (x.convert("sext", "i16") * w.convert("sext", "i16") for x, w in steps))
    low, high = products.shuffle(range(8)), products.shuffle(range(8, 16))
    pairs = sums.code.call("llvm.aarch64.neon.addp", "i16", 8, low, high)
    return sums + sums.code.call("llvm.aarch64.neon.saddlp", "i32", 4, pairs)


def _sdot(sums: Value, steps: Steps) -> Value:
    return sums.code.call("llvm.aarch64.neon.sdot", "i32", 4, sums, *steps[0][::-1])


_AVX2 = "+avx2,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"

INSTRUCTION_SETS = (
    InstructionSet("avx512_vnni", "x86-64", f"{_AVX512},+avx512vnni", 16, 32, 4, _vpdpbusd),
    InstructionSet("avx_vnni", "x86-64", f"{_AVX2},+avxvnni", 8, 16, 2, _vpdpbusd),
    InstructionSet("avx512", "x86-64", _AVX512, 16, 32, 4, _pmaddubsw, 2, joins_steps=True),
    InstructionSet("avx2", "x86-64", _AVX2, 8, 16, 2, _pmaddubsw, 2, joins_steps=True),
    InstructionSet("neon_dot", "aarch64", "+neon,+dotprod", 4, 32, 4, _sdot, 4, True),
    InstructionSet("neon", "aarch64", "+neon", 4, 32, 4, _smull, 6, True, joins_steps=True),
)
"""Fastest first, within each architecture."""
