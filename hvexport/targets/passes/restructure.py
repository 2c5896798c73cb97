"""Reruns the layout rewrites with a target's own settings, since the fastest layout differs."""

import onnx_ir as ir

from hvexport.graph.shapes import infer_shapes
from hvexport.rewrites.hoist_rows import hoist_rows
from hvexport.rewrites.layout import LayoutStyle, choose_layout
from hvexport.rewrites.merge_into_gathers import merge_into_gathers
from hvexport.rewrites.simplify import tidy


def restructure(model: ir.Model, style: LayoutStyle, gather_transposes: bool = False) -> None:
    """Lays the graph out in `style`, then hoists and merges the data-movement ops that remain."""
    for step in (lambda model: choose_layout(model, style), hoist_rows, tidy):
        infer_shapes(model)
        step(model)
    merge_into_gathers(model, gather_transposes)
    infer_shapes(model)
