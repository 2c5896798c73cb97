"""The LLVM modules of a program: one of kernels for each instruction set, and one of tables.

The tables have the layout that `host/program.h` declares.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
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
class KernelModule:
    isa: InstructionSet
    text: str
    arguments: list[list[int]]
    """For each operator in the schedule's order, the offsets of its data."""
    work_bytes: int
    constants: int
    """Where the weights file holds the start of the arena."""


def emit_kernels(
    phases: Sequence[Phase],
    layout: Layout,
    isa: InstructionSet,
    weights: WeightsFile,
    functions: Functions,
) -> KernelModule:
    names: dict[str, str] = {}
    steps, arguments, work_bytes = [], [], 0
    for task in (task for phase in phases for task in phase):
        for operator in task.operators:
            kernel = Kernel(isa, task, layout, weights, functions)
            _EMITTERS[type(operator)](kernel, operator)
            name = f"@{type(operator).__name__}.{isa.name}.{len(names)}"
            steps.append(f"ptr {names.setdefault(str(kernel), name)}")
            arguments.append(kernel.arguments)
            work_bytes = max(work_bytes, kernel.work_bytes)
    definitions = (
        f"define internal void {name}({PARAMETERS}) {_ATTRIBUTES} {{\n{body}\n}}"
        for body, name in names.items()
    )
    table = f"@kernels.{isa.name} = hidden constant {_array('ptr', steps)}"
    constants = weights.add(layout.constants(isa.signed_activations))
    return KernelModule(isa, "\n".join([*definitions, table]), arguments, work_bytes, constants)


def emit_tables(
    phases: Sequence[Phase], layout: Layout, modules: Sequence[KernelModule], weights: WeightsFile
) -> str:
    lines: list[str] = []

    def define(value: str) -> str:
        lines.append(f"@table{len(lines)} = private constant {value}")
        return f"ptr @table{len(lines) - 1}"

    def numbers(values: Iterable[int]) -> str:
        return define(_array("i64", [f"i64 {value:d}" for value in values]))

    def variant(module: KernelModule) -> str:
        lines.append(f"@kernels.{module.isa.name} = external hidden constant ptr")
        name = define(f'[{len(module.isa.name) + 1} x i8] c"{module.isa.name}\\00"')
        arguments = define(_array("ptr", list(map(numbers, module.arguments))))
        return _record(name, f"ptr @kernels.{module.isa.name}", arguments, module.constants)

    def ports(listed: Sequence[ops.Port]) -> str:
        tensors = ((port.tensor, port.batched) for port in listed)
        return numbers(n for t, batched in tensors for n in (layout.places[t], t.bytes, batched))

    program, tasks = layout.program, [task for phase in phases for task in phase]
    firsts = accumulate((len(task.operators) for task in tasks), initial=0)
    task_fields = (
        (
            first,
            len(t.operators),
            t.size // t.unit,
            t.unit,
            t.smallest // t.unit,
            t.largest // t.unit,
        )
        for first, t in zip(firsts, tasks, strict=False)
    )
    fields = _record(
        len(modules),
        define(_array("{ptr, ptr, ptr, i64}", list(map(variant, modules)))),
        len(phases),
        numbers(accumulate(map(len, phases), initial=0)),
        numbers(field for own in task_fields for field in own),
        len(program.operators),
        len(program.inputs),
        ports(program.inputs),
        len(program.outputs),
        ports(program.outputs),
        layout.constant_bytes,
        layout.arena_bytes,
        layout.tile_bytes,
        max(module.work_bytes for module in modules),
        weights.size,
        weights.checksum(),
    )
    return "\n".join([*lines, f"@program = hidden constant {fields}"])


def _array(element: str, items: Sequence[str]) -> str:
    return f"[{len(items)} x {element}] [{', '.join(items)}]"


def _record(*fields: int | str) -> str:
    typed = [field if isinstance(field, str) else f"i64 {field}" for field in fields]
    return f"{{{', '.join(field.split()[0] for field in typed)}}} {{{', '.join(typed)}}}"
