"""Folds a constant Mul or Add into a neighbouring layer's weights, across any data-movement ops.

    Conv -> BatchNorm                       Conv
    LayerNorm(g, b) -> windows -> Linear    LayerNorm -> windows -> Linear
    Linear -> heads -> q k^T -> * scale     Linear -> heads -> q k^T

A layer upstream is tried first, then the layers downstream, then a norm or constant upstream. An op
that nothing can absorb stays in the graph: an Add, for example, cannot cross zero padding.
"""

from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import compact, pattern_for
from hvexport.graph.edit import constant, nodes, operands, replace
from hvexport.graph.layers import Layer
from hvexport.graph.shapes import dims
from hvexport.rewrites.affines.change import Change, Edits
from hvexport.rewrites.affines.downstream import absorb_downstream
from hvexport.rewrites.affines.upstream import absorb_upstream


def fold_affines(model: ir.Model) -> int:
    def affines() -> list[ir.Node]:
        return list(nodes(model.graph, "Mul", "Add"))

    return (
        _sweep(affines(), lambda node, change: _upstream(node, change, layers_only=True))
        + _sweep(affines()[::-1], lambda node, change: absorb_downstream(node.outputs[0], change))
        + fold_upstream(affines())
    )


def fold_upstream(affines: Iterable[ir.Node]) -> int:
    return _sweep(affines, lambda node, change: _upstream(node, change, layers_only=False))


def _upstream(node: ir.Node, change: Change, layers_only: bool) -> Edits | None:
    return absorb_upstream(operands(node)[0], change, [node], layers_only)


def _sweep(candidates: Iterable[ir.Node], plan: Callable[[ir.Node, Change], Edits | None]) -> int:
    folded = 0
    for node in candidates:
        if node.graph is None or (change := _change(node)) is None:
            continue
        edits = [] if change.is_identity else plan(node, change)
        if edits is not None:
            for edit in edits:
                edit()
            replace(node.outputs[0], operands(node)[0])
            folded += 1
    return folded


def _change(node: ir.Node) -> Change | None:
    source, array = operands(node)[0], constant(node.inputs[1])
    if array is None or array.dtype != np.float32 or not np.isfinite(array).all():
        return None
    if not dims(source) or dims(source) != dims(node.outputs[0]) or Layer.making(node.outputs[0]):
        return None
    return Change(compact(pattern_for(source, array)), scales=node.op_type == "Mul")
