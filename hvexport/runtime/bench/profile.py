"""Where the time goes, by PyTorch module and by precision."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from hvexport.runtime.backends.session import Kernel

# Nodes are named `module.path/Op_N`, and runtimes add to that name when they fuse or convert.
_MODULE = re.compile(r"(?:^|[\s:(\[])([\w.-]+)/[A-Za-z]\w*_\d")


@dataclass(frozen=True)
class ModuleTime:
    """`module` is empty for kernels that the runtime inserted, and for the root module's."""

    module: str
    ms: float
    ops: list[str]
    precisions: list[str]


def module_of(node_name: str) -> str:
    found = _MODULE.search(node_name)
    return found[1] if found else ""


def by_module(kernels: Sequence[Kernel]) -> list[ModuleTime]:
    """Slowest first. Kernels that belong to no module are grouped by operator."""
    groups: dict[tuple[str, str], list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        module = module_of(kernel.name)
        groups[module, "" if module else kernel.op].append(kernel)
    times = [
        ModuleTime(
            module,
            sum(kernel.ms for kernel in group),
            sorted({kernel.op for kernel in group}),
            sorted({kernel.precision for kernel in group}),
        )
        for (module, _), group in groups.items()
    ]
    return sorted(times, key=lambda item: -item.ms)


def by_precision(kernels: Sequence[Kernel]) -> dict[str, float]:
    """Each precision's share of the kernels' time, largest first."""
    times: dict[str, float] = defaultdict(float)
    for kernel in kernels:
        times[kernel.precision] += kernel.ms
    total = sum(times.values()) or 1.0
    return {name: times[name] / total for name in sorted(times, key=lambda name: -times[name])}
