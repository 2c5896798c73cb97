"""Names the first PyTorch module whose output differs between two graphs.

Module outputs are pinned: added to the graph's outputs, whose names every stage keeps. That can
prevent the very fusion that is wrong, so the search starts with the innermost modules and then
pins fewer and fewer values.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import onnx_ir as ir

from hvexport.capture.locations import SourceLocation, location_of
from hvexport.graph.edit import module_of, operands
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.graph.files import file_bytes
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME, open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.tasks.output_error import relative_error


def first_divergence(
    reference: ir.Model,
    failing: ir.Model,
    feeds: Feeds,
    tolerance: float,
    target: str = REFERENCE_RUNTIME,
    settings: Mapping[str, Any] | None = None,
) -> SourceLocation | None:
    """Where `failing`, run on `target`, first differs from `reference` on ONNX Runtime.

    For the precision and back-end stages: the two graphs' values are matched by name.
    """
    return _search(
        reference, lambda names: _pinned(failing, names), feeds, tolerance, target, settings
    )


def divergence_in_stage(
    before: ir.Model,
    stage: Callable[[ir.Model], ir.Model],
    feeds: Feeds,
    tolerance: float,
    target: str,
) -> SourceLocation | None:
    """Where `stage` first changes what `before` computes. The stage is given copies."""
    return _search(before, lambda names: stage(_pinned(before, names)), feeds, tolerance, target)


def location_in_message(model: ir.Model, message: str) -> SourceLocation | None:
    """The node that a runtime's error names, if it names one."""
    words = set(re.findall(r"[\w./]+", message))
    for node in model.graph:
        if node.name in words or any(value.name in words for value in node.outputs if value.uses()):
            return location_of(node)
    return None


def _search(
    reference: ir.Model,
    failing: Callable[[Collection[str]], ir.Model],
    feeds: Feeds,
    tolerance: float,
    target: str,
    settings: Mapping[str, Any] | None = None,
) -> SourceLocation | None:
    deepest = max((module_of(node).count(".") + 1 for node in reference.graph), default=1)
    for depth in (None, *range(deepest, 0, -1)):
        pins = _module_outputs(reference.graph, depth)
        model = failing({value.name or "" for value in pins})
        try:
            expected = Evaluator(reference, list(pins))(feeds)
            got = open_session(target, file_bytes(model), settings=settings, timed=False).run(feeds)
        except SessionError as error:
            return location_in_message(model, str(error))
        for (value, location), right in zip(pins.items(), expected, strict=True):
            if value.name in got and relative_error(got[value.name or ""], right) > tolerance:
                return location
    return None


def _module_outputs(graph: ir.Graph, depth: int | None) -> dict[ir.Value, SourceLocation]:
    """The float outputs of each module at `depth`, in order. For None, of each source line."""

    def location(node: ir.Node) -> SourceLocation:
        found = location_of(node)
        return SourceLocation(".".join(found.module.split(".")[:depth]), found.line)

    def owner(node: ir.Node) -> object:
        return location(node) if depth is None else location(node).module

    live, pins = set(graph.inputs), {}
    for node in graph:
        if node.op_type in ("Shape", "Size") or live.isdisjoint(operands(node)):
            continue
        live.update(node.outputs)
        for value in node.outputs:
            leaves = value.is_graph_output() or any(
                owner(n) != owner(node) for n in value.consumers()
            )
            if leaves and (value.dtype == ir.DataType.FLOAT or value.is_graph_output()):
                pins[value] = location(node)
    return pins


def _pinned(model: ir.Model, names: Collection[str]) -> ir.Model:
    copy = model.clone()
    made = (value for node in copy.graph for value in node.outputs)
    copy.graph.outputs.extend(
        [v for v in made if v.name in names and v.type is not None and not v.is_graph_output()]
    )
    return copy
