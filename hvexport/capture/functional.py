"""Prepares a traced program for translation, without tracing it again where that can be avoided.

PyTorch's decomposition traces the whole model a second time, and costs more than all the rest.
Most vision models need it only for a few in-place operators such as `x += y`.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from hvexport.capture.torch_internals import (
    ONNXRegistry,
    OpOverload,
    insert_type_promotion_nodes,
    overload_name,
    remove_assertion_nodes,
    schema_of,
    storage_id,
)

# In-place operators that act on each element alone, though PyTorch does not tag them so.
_ALSO_POINTWISE = ("detach_", "dropout_", "hardswish_", "hardsigmoid_", "hardtanh_", "leaky_relu_")


def prepare_directly(program: ExportedProgram, registry: ONNXRegistry) -> bool:
    """Edits `program` so that every node has a translation, or returns False to decompose it."""
    remove_assertion_nodes(program.graph_module)
    nodes = list(program.graph.nodes)
    order = {node: position for position, node in enumerate(nodes)}
    sharing = defaultdict(list)
    for node in nodes:
        if isinstance(node.meta.get("val"), torch.Tensor):
            sharing[storage_id(node.meta["val"])].append(node)

    targets = {}
    for node in nodes:
        if node.op == "get_attr":
            return False
        if node.op != "call_function" or node.target is operator.getitem:
            continue
        targets[node] = node.target
        if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            targets[node] = _out_of_place(node)
            if targets[node] is None:
                return False
            aliases = sharing[storage_id(node.meta["val"])]
            earlier = [alias for alias in aliases if order[alias] < order[node]]
            if not earlier or any(_outlives(alias, order[node], order) for alias in earlier):
                return False
        if not registry.is_registered(targets[node]):
            return False
    for node, target in targets.items():
        node.target = target
    if any(map(_mixes_types, targets)):
        insert_type_promotion_nodes(program.graph_module)
    return True


def promote_where_operands(program: ExportedProgram) -> None:
    """Casts the integer in `where(mask, 0, -inf)`, since PyTorch 2.10's own pass fails on it."""
    aten, graph = torch.ops.aten, program.graph
    for node in graph.find_nodes(op="call_function", target=aten.where.Scalar):
        if isinstance(node.args[1], int) and isinstance(node.args[2], float):
            node.update_arg(1, float(node.args[1]))
    for node in graph.find_nodes(op="call_function", target=aten.where.ScalarOther):
        tensor, dtype = node.args[1], node.meta["val"].dtype
        if tensor.meta["val"].dtype != dtype:
            with graph.inserting_before(node):
                cast = graph.call_function(aten._to_copy.default, (tensor,), {"dtype": dtype})
            cast.meta = {**node.meta, "val": tensor.meta["val"].to(dtype)}
            node.update_arg(1, cast)


def _out_of_place(node: Node) -> Any:
    """`add` for `add_`, if it gives the same type."""
    target: Any = node.target
    name = target.overloadpacket.__name__
    if not name.endswith("_") or not isinstance(node.meta.get("val"), torch.Tensor):
        return None
    if name != "detach_" and (torch.Tag.inplace_view in target.tags or _mixes_types(node)):
        return None
    functional = getattr(getattr(torch.ops.aten, name[:-1], None), overload_name(target), None)
    if functional is None or len(schema_of(functional).arguments) != len(
        schema_of(target).arguments
    ):
        return None
    return functional if torch.Tag.pointwise in functional.tags or name in _ALSO_POINTWISE else None


def _outlives(alias: Node, position: int, order: dict[Node, int]) -> bool:
    """Whether anything could see, through `alias`, a write made at `position`."""
    return alias.op == "placeholder" or any(order[user] > position for user in alias.users)


def _mixes_types(node: Node) -> bool:
    """Whether PyTorch may have promoted an operand of `node` to another type."""
    target = node.target
    if not isinstance(target, OpOverload):
        return False
    name = target.overloadpacket.__name__
    if target.is_view or name in ("index", "reshape", "to", "expand", "pad"):
        return False
    values = [item.meta.get("val") for item in (node, *node.all_input_nodes)]
    tensors = [item for value in values for item in (value if isinstance(value, list) else [value])]
    return any(getattr(tensor, "dtype", None) != torch.float32 for tensor in tensors)
