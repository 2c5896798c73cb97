"""Which layers an execution provider left to the CPU, read from ONNX Runtime's profile.

ONNX Runtime does so silently, for any node that the provider has no kernel for.
"""

import re
from collections.abc import Iterable

from hvexport.runtime.backends.session import CpuFallback

_LAYER = re.compile("Conv|MatMul|Gemm|Attention|Einsum")
_INTEGER = re.compile("Integer|Quantize|^Q(Linear|Gemm|Attention)")


def cpu_fallback(provider: str, nodes: Iterable[tuple[str, str]]) -> CpuFallback | None:
    """`nodes` has the operator and the provider of each node that ran.

    Only convolutions and matrix products count, since shapes are always computed on the CPU.
    """
    own, on_cpu = [], []
    for op, ran_on in nodes:
        if ran_on == provider and not op.startswith("Memcpy"):
            own.append(op)
        elif ran_on != provider and _LAYER.search(op):
            on_cpu.append(op)
    if not own:
        return CpuFallback(f"{provider} left the whole model to the CPU", is_main_work=True)
    if not on_cpu:
        return None
    # A provider that compiles subgraphs names each after itself, and hides the layers inside.
    is_countable = all(op.isalnum() for op in own)
    is_most = is_countable and len(on_cpu) > sum(bool(_LAYER.search(op)) for op in own)
    return CpuFallback(
        f"{provider} left {len(on_cpu)} layer{'s' * (len(on_cpu) > 1)} to the CPU "
        f"({', '.join(sorted(set(on_cpu)))})",
        is_main_work=is_most or any(map(_INTEGER.search, on_cpu)),
    )
