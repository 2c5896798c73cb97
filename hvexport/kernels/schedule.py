"""Groups operators into phases. Threads share out a phase's work, and meet only at its end.

An operator that reads each row where the one before wrote it joins that one's task, and a tile of
rows goes through all of them while it is in cache. Only an operator that reads other rows, such as
attention or a convolution, must wait for the next phase.
"""

from dataclasses import dataclass, field
from math import lcm
from typing import Literal

from hvexport.kernels.program import (
    Attention,
    BatchedProduct,
    Depthwise,
    Operator,
    Product,
    Program,
    Rows,
    Tensor,
)

Split = Literal["rows", "columns", "heads"]

COLUMN_UNIT, QUERY_UNIT = 64, 64
"""Threads share out a product's columns, and a head's queries, in units of this many."""
FEWEST_PRODUCT_ROWS = 8
"""A tile holds at least one block of a product's rows, on any instruction set."""

# With few rows and large weights, threads that shared out rows would each read all the weights.
_FEW_ROWS, _LARGE_WEIGHT_BYTES = 64, 96 << 10
_TILE_BYTES, _TILE_ROWS = 8 << 10, (60, 120)  # of one tensor, so that a few fit the first cache
_SHORTEST_JOB = 3000  # in cycles: a shorter one would take longer to hand to another thread


@dataclass(eq=False)
class Task:
    """Operators that run one after another on each job: a range of `size` rows, columns or heads.

    The host cuts the jobs to suit its thread count. Each is a multiple of `unit`, and at most
    `largest`. It is at least `smallest`, unless the whole task is smaller.
    """

    split: Split
    size: int
    operators: list[Operator] = field(default_factory=list)
    unit: int = 1
    smallest: int = 1
    largest: int = 1


Phase = list[Task]


def schedule(program: Program) -> list[Phase]:
    """Each operator goes into the earliest phase in which its operands are ready."""
    phases: list[Phase] = []
    written: dict[Tensor, tuple[int, Split]] = {}
    for operator in program.operators:
        (split, size), number = _split(operator), 0
        for rows in operator.reads:
            follows = split == "rows" and follows_rows(program, operator, rows)
            for phase, how in (written[t] for t in program.owners(rows.starts) if t in written):
                number = max(number, phase + (not follows or how != "rows"))
        phases += [[] for _ in range(number + 1 - len(phases))]
        same = (t for t in phases[number] if t.split == split == "rows" and t.size == size)
        if (task := next(same, None)) is None:
            phases[number].append(task := Task(split, size))
        task.operators.append(operator)
        written.update(dict.fromkeys(operator.outputs, (number, split)))
    for task in (task for phase in phases for task in phase):
        _size_jobs(task)
    return phases


def follows_rows(program: Program, operator: Operator, rows: Rows) -> bool:
    """Whether the operator's row n reads only row n of one tensor."""
    if isinstance(operator, Depthwise) and rows is operator.source:
        return False
    return len(rows.starts) == operator.rows and program.aligned_source(rows) is not None


def _split(operator: Operator) -> tuple[Split, int]:
    if isinstance(operator, Attention):
        return "heads", operator.rows * -(-operator.query.taps // QUERY_UNIT)
    large = isinstance(operator, Product) and operator.weight.nbytes >= _LARGE_WEIGHT_BYTES
    if large and operator.rows <= _FEW_ROWS and operator.width > COLUMN_UNIT:
        return "columns", -(-operator.width // COLUMN_UNIT)
    return "rows", operator.rows


def _size_jobs(task: Task) -> None:
    operators = task.operators
    smallest = min(_SHORTEST_JOB * task.size // sum(map(_cycles, operators)) + 1, task.size)
    largest = 4 * smallest
    if task.split == "rows":
        task.unit = lcm(*(op.run for op in operators if isinstance(op, Depthwise)))
        row_bytes = max(t.width * t.item_bytes for op in operators for t in op.outputs)
        largest = min(max(_TILE_BYTES // row_bytes, _TILE_ROWS[0]), _TILE_ROWS[1])
        if any(isinstance(op, Product) for op in operators):
            smallest = max(smallest, FEWEST_PRODUCT_ROWS)
    task.smallest = -(-smallest // task.unit) * task.unit
    task.largest = min(max(largest // task.unit * task.unit, 2 * task.smallest), task.size)


def _cycles(operator: Operator) -> int:
    """A rough estimate, which only has to tell a tiny task from a large one."""
    if isinstance(operator, Attention):
        steps = operator.query.taps * operator.key.taps * 2
    elif isinstance(operator, Product):
        steps = len(operator.weight) * operator.weight.itemsize // 8
    elif isinstance(operator, BatchedProduct):
        steps = operator.left.width
    else:
        steps = sum(rows.taps * rows.width for rows in operator.operands) // operator.width
    return operator.rows * (-(-operator.width // 8) * (steps + 2) + 4)
