"""The LLVM module of tables that the host reads, laid out as `host/program.h` declares."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from hvexport.kernels.emit.module import KernelModule, Plan, constant_array
from hvexport.kernels.program import Port
from hvexport.kernels.schedule import Task

Field = int | str
"""A 64-bit number, or a pointer with its type."""


def emit_tables(
    plans: Sequence[Plan], names: Sequence[str], modules: Sequence[KernelModule]
) -> str:
    tables = _Tables()
    programs = [
        [tables.text(name), *_program(tables, plan, number, modules)]
        for number, (plan, name) in enumerate(zip(plans, names, strict=True))
    ]
    return "\n".join(
        [
            *(f"@kernels.{module.isa.name} = external hidden constant ptr" for module in modules),
            *tables.lines,
            f"@programs = hidden constant {_records(programs)}",
            f"@program_count = hidden constant i64 {len(programs)}",
        ]
    )


class _Tables:
    """Each method defines a constant, and returns a pointer to it."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def numbers(self, values: Iterable[int]) -> str:
        return self.define(constant_array("i64", [f"i64 {value:d}" for value in values]))

    def text(self, value: str) -> str:
        return self.define(f'[{len(value) + 1} x i8] c"{value}\\00"')

    def define(self, value: str) -> str:
        self.lines.append(f"@table{len(self.lines)} = private constant {value}")
        return f"ptr @table{len(self.lines) - 1}"


def _program(
    tables: _Tables, plan: Plan, number: int, modules: Sequence[KernelModule]
) -> list[Field]:
    def variant(module: KernelModule) -> list[Field]:
        name, own = module.isa.name, module.variants[number]
        kernels = f"ptr getelementptr (ptr, ptr @kernels.{name}, i64 {own.first_kernel})"
        arguments = constant_array("ptr", list(map(tables.numbers, own.arguments)))
        return [tables.text(name), kernels, tables.define(arguments), own.constants]

    def port(own: Port) -> list[Field]:
        place = [layout.places[own.tensor], own.tensor.bytes, own.batched]
        element_type = ir.DataType.from_numpy(np.dtype(own.dtype)).value
        return [*place, element_type, len(own.shape), tables.numbers(own.shape)]

    layout, program = plan.layout, plan.layout.program
    tasks = [task for phase in plan.phases for task in phase]
    firsts = accumulate((len(task.operators) for task in tasks), initial=0)
    return [
        len(modules),
        tables.define(_records(list(map(variant, modules)))),
        len(plan.phases),
        tables.numbers(accumulate(map(len, plan.phases), initial=0)),
        tables.define(_records(list(map(_task, tasks, firsts, strict=False)))),
        len(program.operators),
        len(program.inputs),
        tables.define(_records(list(map(port, program.inputs)))),
        len(program.outputs),
        tables.define(_records(list(map(port, program.outputs)))),
        layout.constant_bytes,
        layout.arena_bytes,
        layout.tile_bytes,
        max(module.variants[number].work_bytes for module in modules),
        plan.weights.size,
        plan.weights.checksum(),
    ]


def _task(task: Task, first_operator: int) -> list[Field]:
    units, smallest, largest = (n // task.unit for n in (task.size, task.smallest, task.largest))
    return [first_operator, len(task.operators), units, task.unit, smallest, largest]


def _records(records: Sequence[Sequence[Field]]) -> str:
    """An array of structures. Every field is 8 bytes, so one flat structure has the same layout."""
    fields = [f if isinstance(f, str) else f"i64 {f:d}" for record in records for f in record]
    return f"{{{', '.join(field.split()[0] for field in fields)}}} {{{', '.join(fields)}}}"
