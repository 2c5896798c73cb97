"""Runs an in-memory graph to read any of its intermediate values.

The graph is split into stages, each with its own session. That way only one stage's weights are
copied at a time, and a run that differs from an earlier one only near the end can skip the first
stages.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from hvexport.graph.edit import operands
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.tensor_spec import Array

Feeds = Mapping[str, Array]

_STAGES, _FEWEST_NODES = 12, 48
_BOUNDARY_TYPES = tuple(map(ir.TensorType, (ir.DataType.FLOAT, ir.DataType.INT64)))
# Fusions gain little when intermediate values are outputs.
_SETTINGS = {"graph_optimization_level": "ORT_DISABLE_ALL"}


@dataclass
class _Stage:
    nodes: list[ir.Node] = field(default_factory=list)
    reads: dict[ir.Value, None] = field(default_factory=dict)  # used as an ordered set


class Evaluator:
    """A function from the model's inputs to `values`, or to their shapes.

    A new stage also begins at or soon after each of `breaks`.
    """

    def __init__(
        self,
        model: ir.Model,
        values: Sequence[ir.Value],
        shapes_only: bool = False,
        threads: int | None = None,
        breaks: Collection[ir.Node] = (),
    ) -> None:
        self._names = [f"{value.name}{'.shape' * shapes_only}" for value in values]
        self._sessions: list[Session] = []
        stages, wanted = list(_stages(model.graph, breaks)), dict.fromkeys(values)
        stages[0].reads |= {value: None for value in wanted if value.producer() is None}
        read_later = set[ir.Value]()
        for stage in reversed(stages):
            produced = [value for node in stage.nodes for value in node.outputs]
            available = [
                *produced,
                *(v for v in stage.reads if stage is stages[0] and not v.producer()),
            ]
            requested = [value.name or "" for value in available if value in wanted]
            passed_on = [value.name or "" for value in produced if value in read_later]
            if requested or passed_on:
                content = _serialized(model, stage, requested, passed_on, shapes_only)
                session = open_session(
                    "onnxruntime", content, threads=threads, settings=_SETTINGS, timed=False
                )
                self._sessions.insert(0, session)
                read_later.update(stage.reads)

    def __call__(self, feeds: Feeds) -> list[Array]:
        return self.values(self.state(feeds))

    def state(self, feeds: Feeds, earlier: Feeds | None = None) -> Feeds:
        """Runs the stages, and returns the requested values and all tensors passed between stages.

        Given an `earlier` state, `feeds` need only hold the inputs that changed. Stages that do not
        depend on them are skipped.
        """
        known, changed = {**(earlier or {}), **feeds}, set(feeds)
        for session in self._sessions:
            if earlier is None or not changed.isdisjoint(session.input_names):
                known |= session.run(known)
                changed.update(session.output_names)
        return known

    def values(self, state: Feeds) -> list[Array]:
        return [state[name] for name in self._names]


def _stages(graph: ir.Graph, breaks: Collection[ir.Node]) -> Iterator[_Stage]:
    """Splits the graph into similar-sized stages, where only float and int64 tensors cross."""
    reads: dict[ir.Node, list[ir.Value]] = {}
    for node in graph.all_nodes():  # a subgraph's nodes come right after their If or Loop
        if node.graph is graph:
            inputs = reads[node] = []
        inputs += [value for value in operands(node) if value.graph is graph]
    readers = Counter(value for inputs in reads.values() for value in inputs)
    stage, blocking, is_full = _Stage(), set[ir.Value](), False
    for node, inputs in reads.items():
        is_full |= node in breaks or len(stage.nodes) >= max(len(reads) / _STAGES, _FEWEST_NODES)
        if is_full and stage.nodes and not blocking:
            yield stage
            stage, is_full = _Stage(), False
        stage.nodes.append(node)
        stage.reads |= dict.fromkeys(inputs)
        readers.subtract(inputs)
        blocking.update(value for value in node.outputs if value.type not in _BOUNDARY_TYPES)
        blocking = {value for value in blocking if readers[value]}
    yield stage


def _serialized(
    model: ir.Model, stage: _Stage, requested: list[str], passed_on: list[str], shapes_only: bool
) -> bytes:
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(
        onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()
    )
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    graph, inside = proto.graph, set(stage.nodes)
    for node in stage.nodes:
        ir.serde.serialize_node_into(graph.node.add(), node)
    for value in stage.reads:
        if value.is_initializer() and value.const_value is not None:
            ir.serde.serialize_tensor_into(graph.initializer.add(), value.const_value)
            graph.initializer[-1].name = value.name or ""
        elif value.producer() not in inside:
            ir.serde.serialize_value_into(
                graph.input.add(), ir.Value(name=value.name, type=value.type)
            )
    if shapes_only:
        graph.node.extend(onnx.helper.make_node("Shape", [n], [f"{n}.shape"]) for n in requested)
        requested = [f"{name}.shape" for name in requested]
    outputs = dict.fromkeys([*requested, *passed_on])
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    content: bytes = proto.SerializeToString()
    return content
