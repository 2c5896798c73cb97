"""Finds the largest parts of a graph that the compiler covers, and leaves the rest to a runtime.

1. A covered node joins region n if the paths to it leave the covered nodes at most n times. So no
   region waits for a result of its own, and there are as few regions as can be.
2. Only floats of a fixed shape cross a region's border. A node that would send or take anything
   else goes back to the runtime.
3. Nodes that compute constants belong to no region. Each region that needs them gets a copy.
4. A region with no convolution or matrix product is not worth the copies at its border.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import onnx_ir as ir

from hvexport.graph.edit import operands, producer, prune
from hvexport.graph.shapes import BATCH, dims
from hvexport.kernels.match.graph import uncovered_nodes
from hvexport.kernels.match.ports import can_be_input, can_be_output
from hvexport.runtime.tensor_spec import Array

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul")


@dataclass
class Region:
    nodes: list[ir.Node] = field(default_factory=list)
    inputs: list[ir.Value] = field(default_factory=list)
    outputs: list[ir.Value] = field(default_factory=list)

    def as_model(self, whole: ir.Model) -> ir.Model:
        graph = ir.convenience.extract(whole.graph, self.inputs, self.outputs)
        return ir.Model(graph, ir_version=whole.ir_version)


def find_regions(model: ir.Model) -> list[Region]:
    """In an order in which they can run."""
    outside = {*uncovered_nodes(model), *filter(_mixes_samples, model.graph)}
    while True:
        regions = _group(model.graph, outside)
        if not (refused := {node for region in regions for node in _at_bad_borders(region)}):
            return [own for own in regions if any(n.op_type in _PRODUCTS for n in own.nodes)]
        outside |= refused


def replace_regions(
    model: ir.Model, regions: list[Region], names: list[str], weights: list[Array], domain: str
) -> None:
    """Makes each region one operator, whose first input is its weights."""
    graph, fused = model.graph, []
    for region, name, array in zip(regions, names, weights, strict=True):
        tensor = ir.tensor(array, name=f"{name}.weights")
        stored = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        graph.register_initializer(stored)
        results = [
            ir.Value(name=old.name, type=old.type, shape=old.shape) for old in region.outputs
        ]
        inputs = [stored, *region.inputs]
        fused.append(ir.node(name, inputs, domain=domain, outputs=results, name=f"plugin/{name}"))
    graph.extend(fused)
    graph.opset_imports.setdefault(domain, 1)
    for region, node in zip(regions, fused, strict=True):
        for old, new in zip(region.outputs, node.outputs, strict=True):
            old.replace_all_uses_with(new, replace_graph_outputs=True)
    for value in (value for region in regions for value in region.outputs):
        prune(value.producer())
    graph.sort()


def _group(graph: ir.Graph, outside: set[ir.Node]) -> list[Region]:
    levels: dict[ir.Node, int] = {}
    constants: set[ir.Value] = set(graph.initializers.values())
    regions: dict[int, Region] = {}
    for node in graph:
        read = [value for value in _reads(node) if value not in constants]
        if not read and node not in outside:
            constants.update(node.outputs)
            continue
        before = [own for value in read if (own := value.producer()) in levels and own is not None]
        enters = node not in outside
        levels[node] = max((levels[n] + (enters and n in outside) for n in before), default=0)
        if enters:
            regions.setdefault(levels[node], Region()).nodes.append(node)
    for region in regions.values():
        inside = set(region.nodes)
        read = [value for node in region.nodes for value in operands(node)]
        region.inputs = [
            v for v in dict.fromkeys(read) if v not in constants and v.producer() not in inside
        ]
        region.outputs = [
            value
            for node in region.nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
    return [regions[level] for level in sorted(regions)]


def _reads(node: ir.Node) -> list[ir.Value]:
    """With what the node's branches or its loop body read."""
    bodies = (own.value for own in node.attributes.values() if own.type == ir.AttributeType.GRAPH)
    inner = (own for body in bodies for own in body.all_nodes())
    return [value for own in (node, *inner) for value in operands(own)]


def _at_bad_borders(region: Region) -> Iterator[ir.Node]:
    """A Q/DQ pair is part of the layer that reads it, so it must be on the same side."""
    inside = set(region.nodes)
    for value in region.inputs:
        if not can_be_input(value) or producer(value, "DequantizeLinear"):
            yield from inside.intersection(value.consumers())
    for value in region.outputs:
        if not can_be_output(value) or producer(value, "DequantizeLinear"):
            yield from inside.intersection([value.producer()])


def _mixes_samples(node: ir.Node) -> bool:
    """The kernels take the samples of a dynamic batch one at a time."""

    def has_batch(value: ir.Value) -> bool:
        return prod(dims(value) or ()) % BATCH == 0

    result = node.outputs[0]
    is_data = result.dtype == ir.DataType.FLOAT
    return is_data and any(map(has_batch, operands(node))) and not has_batch(result)
