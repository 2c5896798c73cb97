"""Merges consecutive data-movement ops, such as a roll and a window partition, into one Gather.

The ops are evaluated on a tensor of element indices, so any mix of them composes. They are left
alone if they read more than one tensor, or if the contiguous runs are too short to copy quickly.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import evaluate_movement, is_data_movement, unshaped
from hvexport.graph.edit import Emitter, attribute, operands, replace, sole_consumer
from hvexport.graph.layers import is_activation_product
from hvexport.graph.shapes import BATCH, known_dims, reshape, shaped
from hvexport.runtime.tensor_spec import Array

_SHORTEST_RUN = 8


def merge_into_gathers(model: ir.Model, transposes: bool = False) -> int:
    """With `transposes`, regions of only Transposes are replaced too, even a single Transpose."""
    order = {node: index for index, node in enumerate(model.graph)}
    fused = 0
    for last in reversed(order):
        if last.graph is None or last.op_type in ("Reshape", "Split") or not is_data_movement(last):
            continue
        for with_concats in (True, False):
            region = sorted(_region(last, with_concats), key=order.__getitem__)
            copies = [node.op_type for node in region if node.op_type != "Reshape"]
            only_transposes = set(copies) == {"Transpose"}
            if _is_fusable(last):
                break
            if (transposes if only_transposes else len(copies) > 1) and as_gather(region):
                fused += 1
                break
    return fused


def _is_fusable(node: ir.Node) -> bool:
    """Whether `node` is a rank-4 Transpose that targets fuse into an adjacent MatMul or Conv."""
    neighbours = [*node.outputs[0].consumers(), operands(node)[0].producer()]
    if node.op_type != "Transpose" or len(known_dims(node.outputs[0])) != 4:
        return False
    feeds_product = any(map(is_activation_product, node.outputs[0].consumers()))
    swapped_next = sole_consumer(node.outputs[0], "Transpose") is not None
    on_feature_map = any(n and n.op_type in ("Conv", "MaxPool", "AveragePool") for n in neighbours)
    return on_feature_map or (attribute(node, "perm")[0] != 0 and (feeds_product or swapped_next))


def _data(node: ir.Node) -> list[ir.Value]:
    return operands(node) if node.op_type == "Concat" else operands(node)[:1]


def _region(last: ir.Node, with_concats: bool) -> set[ir.Node]:
    """`last` and the data-movement ops before it that have no consumers outside the region."""
    region, pending = {last}, _data(last)
    while pending:
        node = pending.pop().producer()
        if node is None or node in region or not is_data_movement(node):
            continue
        private = all(
            not value.is_graph_output() and region.issuperset(value.consumers())
            for value in node.outputs
        )
        if private and (with_concats or node.op_type != "Concat"):
            region.add(node)
            pending += _data(node)
    return region


def as_gather(region: list[ir.Node]) -> bool:
    """Replaces these data-movement ops with one Gather if possible, and returns whether it did."""
    entries = {v for node in region for v in _data(node) if v.producer() not in region}
    sources = {unshaped(value) for value in entries}
    if len(sources) > 1:
        return False
    source, output = sources.pop(), region[-1].outputs[0]
    total, wanted = prod(known_dims(source)), prod(known_dims(output))
    batches = [] if total % BATCH else [BATCH]
    if bool(wanted % BATCH) != bool(total % BATCH) or wanted == 0:
        return False
    samples = 2 if batches else 1
    size = total // prod(batches)
    indices = np.arange(size * samples, dtype=np.int32)
    arrays = {v: indices.reshape([n if n % BATCH else -1 for n in known_dims(v)]) for v in entries}
    for node in region:
        arrays.update(
            zip(
                node.outputs, evaluate_movement(node, [arrays[v] for v in _data(node)]), strict=True
            )
        )
    if arrays[output].size != wanted // prod(batches) * samples:
        return False
    taken = arrays[output].reshape(samples, -1)
    run = _run_length(taken[0], size)
    if run < _SHORTEST_RUN or taken[0].max() >= size or (np.diff(taken, axis=0) != size).any():
        return False
    emit = Emitter(region[-1])
    rows = reshape(emit, source, [*batches, size // run, run])
    result = emit("Gather", rows, taken[0, ::run] // run, axis=len(batches))
    shaped(result, [*batches, taken.shape[1] // run, run], source)
    replace(output, reshape(emit, result, known_dims(output)))
    return True


def _run_length(taken: Array, size: int) -> int:
    """The length of the longest aligned block that `taken` always copies contiguously."""
    breaks = np.flatnonzero(np.diff(taken) != 1) + 1
    bounds = np.concatenate([[size, len(taken), taken[0]], breaks, taken[breaks]])
    return int(np.gcd.reduce(bounds))
