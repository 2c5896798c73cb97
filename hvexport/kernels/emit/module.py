"""The LLVM module of kernels for one instruction set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from hvexport.kernels import program as ops
from hvexport.kernels.emit import attention, neighbours, products, rows
from hvexport.kernels.emit.functions import Functions
from hvexport.kernels.emit.instruction_sets import InstructionSet
from hvexport.kernels.emit.kernel import PARAMETERS, Kernel
from hvexport.kernels.layout import Layout
from hvexport.kernels.schedule import Phase
from hvexport.kernels.weights import WeightsFile

_EMITTERS: dict[type[ops.Operator], Callable[[Kernel, Any], None]] = {
    ops.Elementwise: rows.elementwise,
    ops.Copy: rows.copy,
    ops.Reduce: rows.reduce,
    ops.Norm: rows.norm,
    ops.Product: products.product,
    ops.BatchedProduct: products.batched_product,
    ops.Depthwise: neighbours.depthwise,
    ops.Pool: neighbours.pool,
    ops.Attention: attention.attention,
}
_ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'


@dataclass(frozen=True)
class Plan:
    """A scheduled program, and the file that takes its constants."""

    phases: Sequence[Phase]
    layout: Layout
    weights: WeightsFile
    functions: Functions


@dataclass(frozen=True)
class Variant:
    """One program's part of a module of kernels."""

    first_kernel: int
    arguments: list[list[int]]
    """For each operator in the schedule's order, the offsets of its data."""
    work_bytes: int
    constants: int
    """Where the weights file holds the start of the arena."""


@dataclass(frozen=True)
class KernelModule:
    isa: InstructionSet
    text: str
    variants: list[Variant]


def emit_kernels(plans: Sequence[Plan], isa: InstructionSet) -> KernelModule:
    """Equal kernels share one function, across programs too."""
    names: dict[str, str] = {}
    steps: list[str] = []
    variants = []
    for plan in plans:
        first, arguments, work_bytes = len(steps), [], 0
        for task in (task for phase in plan.phases for task in phase):
            for operator in task.operators:
                kernel = Kernel(isa, task, plan.layout, plan.weights, plan.functions)
                _EMITTERS[type(operator)](kernel, operator)
                name = f"@{type(operator).__name__}.{isa.name}.{len(names)}"
                steps.append(f"ptr {names.setdefault(str(kernel), name)}")
                arguments.append(kernel.arguments)
                work_bytes = max(work_bytes, kernel.work_bytes)
        constants = plan.weights.add(plan.layout.constants(isa.signed_activations))
        variants.append(Variant(first, arguments, work_bytes, constants))
    definitions = (
        f"define internal void {name}({PARAMETERS}) {_ATTRIBUTES} {{\n{body}\n}}"
        for body, name in names.items()
    )
    table = f"@kernels.{isa.name} = hidden constant {constant_array('ptr', steps)}"
    return KernelModule(isa, "\n".join([*definitions, table]), variants)


def constant_array(element: str, items: Sequence[str]) -> str:
    return f"[{len(items)} x {element}] [{', '.join(items)}]"
