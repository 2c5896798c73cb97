"""Running a graph that is in memory, to read any of its values.

It runs in stages. Only one stage's weights are then copied at a time, and a run that differs from
an earlier one only near its end need not start from the beginning.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from hvexport.graph.edit import operands
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.tensor_spec import Array

Feeds = Mapping[str, Array]

_MOST_STAGES, _FEWEST_NODES = 12, 48
_CAN_CROSS = tuple(map(ir.TensorType, (ir.DataType.FLOAT, ir.DataType.INT64)))
# Fusions gain little when values are tapped.
_SETTINGS = {"graph_optimization_level": "ORT_DISABLE_ALL"}


@dataclass
class _Stage:
    nodes: list[ir.Node] = field(default_factory=list)
    reads: dict[ir.Value, None] = field(default_factory=dict)  # a set, in a fixed order


class Evaluator:
    """A function from the model's inputs to `values`, or to their shapes."""

    def __init__(
        self, model: ir.Model, values: Sequence[ir.Value], shapes_only: bool = False
    ) -> None:
        self._names = [f"{value.name}{'.shape' * shapes_only}" for value in values]
        self._sessions: list[Session] = []
        stages, wanted = list(_stages(model.graph)), dict.fromkeys(values)
        stages[0].reads |= {value: None for value in wanted if value.producer() is None}
        read_later = set[ir.Value]()
        for stage in reversed(stages):
            made = [value for node in stage.nodes for value in node.outputs]
            own = [*made, *(v for v in stage.reads if stage is stages[0] and not v.producer())]
            shown = [value.name or "" for value in own if value in wanted]
            passed_on = [value.name or "" for value in made if value in read_later]
            if shown or passed_on:
                self._sessions.insert(0, _open(model, stage, shown, passed_on, shapes_only))
                read_later.update(stage.reads)

    def __call__(self, feeds: Feeds) -> list[Array]:
        return self.values(self.state(feeds))

    def state(self, feeds: Feeds, earlier: Feeds | None = None) -> Feeds:
        """All that passes between the stages. `feeds` may be just those that differ from the
        `earlier` state's, and the stages that they do not reach are then left out."""
        known, changed = {**(earlier or {}), **feeds}, set(feeds)
        for session in self._sessions:
            if earlier is None or not changed.isdisjoint(session.input_names):
                known |= session.run(known)
                changed.update(session.output_names)
        return known

    def values(self, state: Feeds) -> list[Array]:
        return [state[name] for name in self._names]


def _stages(graph: ir.Graph) -> Iterator[_Stage]:
    """Runs of nodes of about one length, cut only where all that crosses has a plain type."""
    reads: dict[ir.Node, list[ir.Value]] = {}
    for node in graph.all_nodes():  # those inside an If or a Loop follow it
        if node.graph is graph:
            own = reads[node] = []
        own += [value for value in operands(node) if value.graph is graph]
    readers = Counter(value for own in reads.values() for value in own)
    stage, stuck = _Stage(), set[ir.Value]()
    for node, own in reads.items():
        if len(stage.nodes) >= max(len(reads) / _MOST_STAGES, _FEWEST_NODES) and not stuck:
            yield stage
            stage = _Stage()
        stage.nodes.append(node)
        stage.reads |= dict.fromkeys(own)
        readers.subtract(own)
        stuck.update(value for value in node.outputs if value.type not in _CAN_CROSS)
        stuck = {value for value in stuck if readers[value]}
    yield stage


def _open(
    model: ir.Model, stage: _Stage, shown: list[str], passed_on: list[str], shapes_only: bool
) -> Session:
    proto = onnx.ModelProto(ir_version=model.ir_version)
    proto.opset_import.extend(onnx.helper.make_opsetid(*own) for own in model.opset_imports.items())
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
        graph.node.extend(onnx.helper.make_node("Shape", [n], [f"{n}.shape"]) for n in shown)
        shown = [f"{name}.shape" for name in shown]
    outputs = dict.fromkeys([*shown, *passed_on])
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))
    return open_session("onnxruntime", proto.SerializeToString(), settings=_SETTINGS, timed=False)
