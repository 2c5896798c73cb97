"""The graph queries and edits that every rewrite is built from."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from hvexport.runtime.tensor_spec import Array

KEY = "hvexport.layer"
"""Node metadata key: the PyTorch parameter that a layer's weights came from."""


def constant(value: ir.Value | None) -> Array | None:
    """The array that `value` always holds, if it is an initializer or a Constant."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attr.value for name, attr in node.attributes.items()}


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """The input at `index`, or None if that optional input is absent."""
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def nodes(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    """Iterates over the standard-domain nodes of these types while the graph is being edited.

    Nodes that are added or removed during the iteration are skipped.
    """
    for node in list(graph):
        if node.graph is graph and node.domain == "" and node.op_type in op_types:
            yield node


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and node.domain == "" else None


def sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The only consumer of `value`; None if it has several, or one of another type."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output():
        return None
    node = uses[0].node
    return node if not op_types or (node.op_type in op_types and node.domain == "") else None


def module_of(node: ir.Node) -> str:
    """The PyTorch module that a node came from. Nodes are named `module.path/Op_N`."""
    return (node.name or "").rpartition("/")[0]


def fresh_name(graph: ir.Graph, stem: str) -> str:
    """A unique node or value name: `stem` and a number that this graph has not used before."""
    # A clone inherits its parent's metadata, but needs its own counter for reproducible names.
    if graph.meta.get("serial of") is not graph:
        graph.meta["serial of"] = graph
        names = [*graph.initializers, *(value.name for value in graph.inputs)]
        for node in graph.all_nodes():
            names += [node.name, *(value.name for value in node.outputs)]
        tails = ((name or "").rpartition("_")[2] for name in names)
        graph.meta["serial"] = count(max((int(t) for t in tails if t.isdecimal()), default=0) + 1)
    return f"{stem}_{next(graph.meta['serial'])}"


class Emitter:
    """Inserts nodes before `anchor`, and attributes them to the same PyTorch module.

    Within a Loop or an If, `names` is the outermost graph, in which new names must be unique.
    """

    def __init__(self, anchor: ir.Node, names: ir.Graph | None = None) -> None:
        assert anchor.graph is not None
        self.anchor, self.graph = anchor, anchor.graph
        self._names = names or self.graph

    def const(self, array: ArrayLike) -> ir.Value:
        """An initializer. Python floats become float32 and Python ints int64."""
        data = np.asarray(array, order="C")
        if data.dtype == np.float64:
            data = data.astype(np.float32)
        tensor = ir.tensor(data, name=fresh_name(self._names, "const"))
        value = ir.val(tensor.name, tensor.dtype, data.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def node(
        self, op_type: str, inputs: Sequence[Any], count: int = 1, domain: str = "", **attrs: Any
    ) -> ir.Node:
        """A node with `count` outputs. Inputs that are not values become constants."""
        values = [x if x is None or isinstance(x, ir.Value) else self.const(x) for x in inputs]
        node = ir.node(
            op_type,
            values,
            attrs,
            domain=domain,
            outputs=[ir.val(fresh_name(self._names, "t")) for _ in range(count)],
            name=fresh_name(self._names, f"{module_of(self.anchor)}/{op_type}"),
            metadata_props=dict(self.anchor.metadata_props),
        )
        if op_type not in ("Conv", "MatMul"):
            node.metadata_props.pop(KEY, None)
        self.graph.insert_before(self.anchor, node)
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        return node

    def __call__(self, op_type: str, *inputs: Any, **attrs: Any) -> ir.Value:
        return self.node(op_type, inputs, **attrs).outputs[0]


def quantize_and_back(emit: Emitter, value: ir.Value, levels: Sequence[Any]) -> ir.Value:
    """Emits a Q/DQ pair. `levels` holds its scale and zero point."""
    return emit("DequantizeLinear", emit("QuantizeLinear", value, *levels), *levels)


def replace(old: ir.Value, new: ir.Value) -> None:
    """Makes every reader of `old` read `new`, and drops the nodes that this leaves unused."""
    redirect(old, new)
    prune(old.producer())


def redirect(old: ir.Value, new: ir.Value) -> None:
    if old.is_graph_output():
        # A graph output keeps its name and declared shape, so it needs a value of its own.
        node = old.producer()
        assert node is not None
        emit = Emitter(node)
        if new.producer() is None or new.is_graph_output():
            new = emit("Identity", new)
        new.name, old.name = old.name, fresh_name(emit.graph, "t")
        new.shape = old.shape
    new.type = new.type or old.type
    if new.shape is None:
        new.shape = old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def prune(node: ir.Node | None) -> None:
    """Removes `node` if nothing reads it, and then whatever only it was reading."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node is None or node.graph is None:
            continue
        if any(value.uses() or value.is_graph_output() for value in node.outputs):
            continue
        graph, inputs = node.graph, operands(node)
        graph.remove(node, safe=True)
        for value in inputs:
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                assert value.name is not None
                graph.initializers.pop(value.name, None)
            pending.append(value.producer())
