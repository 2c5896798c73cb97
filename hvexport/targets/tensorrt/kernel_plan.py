"""Reads the kernel plan that a TensorRT-RTX engine holds as text.

The first `main` block lists the engine's steps. Any later one describes the inside of a fused step.
NVIDIA does not document this text, so an engine may well lack it.
"""

import re

from hvexport.runtime.bundle.manifest import KernelCounts

_MAIN_BLOCK = re.compile(rb"\nmain \{\n(.*?)\n\}", re.DOTALL)
_STEP = re.compile(rb'^  (\w+)=\{ (?:name="?([^" ]*))?', re.MULTILINE)
_NOT_A_KERNEL = re.compile(rb"signal|wait|shape\w*")
_FUSED_ATTENTION = re.compile(rb"_gem[mv]_mha_v\d+")


def count_kernels(engine: bytes, attentions: int) -> KernelCounts | None:
    """None if the engine holds no plan. `attentions` is the number in its ONNX graph."""
    block = _MAIN_BLOCK.search(engine)
    steps = _STEP.findall(block[1]) if block else []
    names = [name for kind, name in steps if not _NOT_A_KERNEL.fullmatch(kind)]
    fused = sum(bool(_FUSED_ATTENTION.fullmatch(name)) for name in names)
    return KernelCounts(len(names), fused, max(attentions, fused)) if names else None
