"""The rewrites, in order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from hvexport.graph.shapes import infer_shapes
from hvexport.rewrites.exact import EXACT
from hvexport.rewrites.simplify import simplify


@dataclass(frozen=True)
class Rewrite:
    name: str
    effect: str  # completes "N ...", as in "12 norms folded"
    apply: Callable[[ir.Model], int]  # edits in place and counts its changes
    optional: bool = True  # a speed rewrite: the export is right without it


def pipeline(skip: Collection[str] = ()) -> list[Rewrite]:
    steps = [Rewrite(*step, optional=False) for step in EXACT]
    steps.append(Rewrite("simplify", "nodes removed by onnxsim", simplify))
    return [step for step in steps if step.name not in skip]


def apply_rewrite(model: ir.Model, step: Rewrite) -> int:
    """Runs one step. Every value has a shape before it and after it."""
    changes = step.apply(model)
    if changes:
        infer_shapes(model)
    return changes
