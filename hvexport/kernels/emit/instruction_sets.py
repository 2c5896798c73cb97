"""All that differs between CPUs: a row of this table, and its 8-bit dot product."""

from collections.abc import Callable
from dataclasses import dataclass

from hvexport.kernels.emit.code import Value

DotProduct = Callable[[Value, Value, Value], Value]
"""To each 32-bit lane of the sums, adds the products of four activations and four weights."""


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


def _pmaddubsw(sums: Value, activations: Value, weights: Value) -> Value:
    """The 16-bit sums cannot saturate, because rounding bounds each pair of weights."""
    code = sums.code
    pairs = code.call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, activations, weights)
    return sums + code.call("llvm.x86.avx2.pmadd.wd", "i32", 8, pairs, pairs.like(1))


def _vpdpbusd(sums: Value, activations: Value, weights: Value) -> Value:
    name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.lanes}"  # with AVX-VNNI too
    return sums.code.call(name, "i32", sums.lanes, sums, activations, weights)


def _smull(sums: Value, activations: Value, weights: Value) -> Value:
    code = sums.code
    products = activations.convert("sext", "i16") * weights.convert("sext", "i16")
    low, high = products.shuffle(range(8)), products.shuffle(range(8, 16))
    pairs = code.call("llvm.aarch64.neon.addp", "i16", 8, low, high)
    return sums + code.call("llvm.aarch64.neon.saddlp", "i32", 4, pairs)


def _sdot(sums: Value, activations: Value, weights: Value) -> Value:
    return sums.code.call("llvm.aarch64.neon.sdot", "i32", 4, sums, weights, activations)


_AVX2 = "+avx2,+fma"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"

INSTRUCTION_SETS = (
    InstructionSet("avx512_vnni", "x86-64", _AVX512, 16, 32, 4, _vpdpbusd),
    InstructionSet("avx_vnni", "x86-64", f"{_AVX2},+avxvnni", 8, 16, 2, _vpdpbusd),
    InstructionSet("avx2", "x86-64", _AVX2, 8, 16, 2, _pmaddubsw, dot_registers=2),
    InstructionSet("neon_dot", "aarch64", "+neon,+dotprod", 4, 32, 4, _sdot, 4, True),
    InstructionSet("neon", "aarch64", "+neon", 4, 32, 4, _smull, 8, True),
)
"""Fastest first, within each architecture."""
