"""The rewrites, in order."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from hvexport.graph.shapes import infer_shapes
from hvexport.rewrites.affines import fold_affines
from hvexport.rewrites.canonical_affines import canonicalize_affines
from hvexport.rewrites.canonical_linears import canonicalize_linears
from hvexport.rewrites.commute import commute_layers
from hvexport.rewrites.drop_expands import drop_expands
from hvexport.rewrites.exact import EXACT
from hvexport.rewrites.exact.final_sigmoids import expand_final_sigmoids
from hvexport.rewrites.exact.long_norms import stage_long_norms
from hvexport.rewrites.hoist_rows import hoist_rows
from hvexport.rewrites.join_transposes import join_transposes
from hvexport.rewrites.key_bias import drop_key_biases
from hvexport.rewrites.late_gates import delay_gates
from hvexport.rewrites.layout import choose_layout
from hvexport.rewrites.merge_into_gathers import merge_into_gathers
from hvexport.rewrites.merge_linears import merge_linears
from hvexport.rewrites.simplify import simplify, tidy
from hvexport.rewrites.single_head import absorb_single_heads
from hvexport.rewrites.split_projections import split_projections


@dataclass(frozen=True)
class Rewrite:
    name: str
    effect: str  # completes "N ...", as in "12 norms folded"
    apply: Callable[[ir.Model], int]  # edits in place and counts its changes
    optional: bool = True  # only for speed: the export is correct without it


_SIMPLIFY = Rewrite("simplify", "nodes folded or removed by onnxsim", simplify)
_SPEED = [
    # Canonicalize first, so that later rewrites have only one pattern to match for each operation.
    Rewrite("linears", "products converted to MatMuls", canonicalize_linears),
    Rewrite("norms", "norms and scales split into Mul and Add", canonicalize_affines),
    Rewrite("expands", "Expands left to broadcasting", drop_expands),
    Rewrite("gates", "gates moved behind attention", delay_gates),
    Rewrite("commute", "layers moved to the smaller feature map", commute_layers),
    # Layout precedes the algebraic rewrites: it makes layers adjacent and turns 1x1 convolutions
    # into MatMuls.
    Rewrite("layout", "reshapes and transposes merged", choose_layout),
    Rewrite("projections", "joint projections split", split_projections),
    Rewrite("affines", "scales and shifts folded into weights", fold_affines),
    # These two look for Linears with no scale left between them.
    Rewrite("single-head", "key or value projections absorbed", absorb_single_heads),
    Rewrite("merge", "pairs of Linears merged", merge_linears),
    Rewrite("key-bias", "key biases dropped", drop_key_biases),
    # Layout moves data as late as possible. The rewrites after it shift each data-movement op to
    # where it is cheapest.
    Rewrite("relayout", "reshapes and transposes merged again", choose_layout),
    Rewrite("hoist", "row rearrangements moved earlier", hoist_rows),
    Rewrite("share", "equal nodes shared", tidy),
    Rewrite("gathers", "chains of copies made one Gather", merge_into_gathers),
    Rewrite("transposes", "pairs of transposes joined", join_transposes),
]


# These trade speed for accuracy, and are added only where the export needs them.
MORE_ACCURATE = [
    Rewrite("long-norms", "norms summed in two stages", stage_long_norms, optional=False),
    Rewrite("sigmoids", "final sigmoids written with Exp", expand_final_sigmoids, optional=False),
]


def pipeline(skip: Collection[str] = ()) -> list[Rewrite]:
    steps = [*(Rewrite(*step, optional=False) for step in EXACT), _SIMPLIFY, *_SPEED]
    return [step for step in steps if step.name not in skip]


def apply_rewrite(model: ir.Model, step: Rewrite) -> int:
    """Runs one rewrite, then infers any shapes that it left missing. Returns its change count."""
    changes = step.apply(model)
    if changes:
        infer_shapes(model)
    return changes
