"""Moves each elementwise function into the epilogue of the operator before it.

    Product -> t1;  gelu(t1) -> t2;  quantize(t2) -> t3        Product, quantize(gelu(.)) -> t3

A tensor that nothing else reads is then never stored. A function stays an operator of its own if
it reads its newest operand in another order than that was written in.
"""

from functools import cache

from hvexport.kernels.program import (
    Apply,
    Attention,
    Copy,
    Elementwise,
    Expression,
    Load,
    Operator,
    Product,
    Program,
    Tensor,
)

_NARROWEST_PIECE = 4


def fuse(program: Program) -> None:
    fused: list[Operator] = []
    writers: dict[Tensor, int] = {}
    for operator in program.operators:
        position = _host(program, operator, fused, writers)
        if position is None:
            position = len(fused)
            fused.append(operator)
        else:
            _merge(program, operator, fused[position])
        writers.update(dict.fromkeys(operator.outputs, position))
    program.operators = _needed(program, fused)


def _host(
    program: Program, operator: Operator, fused: list[Operator], writers: dict[Tensor, int]
) -> int | None:
    """The position of the operator whose epilogue can take this one."""
    if not isinstance(operator, Elementwise):
        return None
    reads = [
        (rows, writers.get(t, -1)) for rows in operator.reads for t in program.owners(rows.starts)
    ]
    position = max((writer for _, writer in reads), default=-1)
    if position < 0 or not _takes_epilogue(host := fused[position]):
        return None
    own = (rows for rows, writer in reads if writer == position)
    in_order = all(rows.width == host.width and program.aligned_source(rows) for rows in own)
    return position if in_order and host.width == operator.width else None


def _takes_epilogue(operator: Operator) -> bool:
    """After a copy of single elements, an epilogue would not use vectors."""
    if isinstance(operator, Copy) and not isinstance(operator, Product):
        return max(piece.width for piece in operator.pieces) >= min(
            _NARROWEST_PIECE, operator.width
        )
    return not isinstance(operator, Attention)


def _merge(program: Program, operator: Operator, host: Operator) -> None:
    @cache
    def inlined(part: Expression) -> Expression:
        if isinstance(part, Apply):
            return _applied(part.function, tuple(map(inlined, part.arguments)))
        source = program.aligned_source(part.rows) if isinstance(part, Load) else None
        return host.outputs.get(source, part) if source else part

    host.outputs |= {tensor: inlined(part) for tensor, part in operator.outputs.items()}


def _applied(function: str, arguments: tuple[Expression, ...]) -> Apply:
    """Finds `x * sigmoid(x)`, which has a shorter formula as a whole."""
    for x, gate in (arguments, arguments[::-1]) if function == "multiply" else ():
        if isinstance(gate, Apply) and gate.function == "sigmoid" and gate.arguments[0] is x:
            return Apply("silu", (x,))
    return Apply(function, arguments)


def _needed(program: Program, operators: list[Operator]) -> list[Operator]:
    needed, kept = {port.tensor for port in program.outputs}, []
    for operator in reversed(operators):
        operator.outputs = {t: part for t, part in operator.outputs.items() if t in needed}
        if operator.outputs:
            kept.append(operator)
            needed.update(t for rows in operator.reads for t in program.owners(rows.starts))
    return kept[::-1]
