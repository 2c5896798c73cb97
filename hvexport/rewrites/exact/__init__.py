"""Required rewrites: without them, some target would reject the graph or compute a wrong result."""

from collections.abc import Callable

import onnx_ir as ir

from hvexport.rewrites.exact.fold import decompose_folds
from hvexport.rewrites.exact.group_norm import decompose_group_norms
from hvexport.rewrites.exact.layer_norm import fuse_layer_norms
from hvexport.rewrites.exact.loops import scan_appended_rows
from hvexport.rewrites.exact.padding import decompose_pads
from hvexport.rewrites.exact.pool_indices import decompose_indices
from hvexport.rewrites.exact.pools import decompose_pools
from hvexport.rewrites.exact.resize import decompose_resizes
from hvexport.rewrites.exact.zero_borders import pad_zero_borders

# (name, effect, function), in the order in which they run
EXACT: list[tuple[str, str, Callable[[ir.Model], int]]] = [
    ("pool-indices", "pool indices and unpools decomposed", decompose_indices),
    ("pools", "pools given explicit windows and padding", decompose_pools),
    ("resizes", "resizes given explicit weights", decompose_resizes),
    ("folds", "folds decomposed", decompose_folds),
    ("pads", "circular or negative pads decomposed", decompose_pads),
    ("loops", "loops that append given a scan output", scan_appended_rows),
    ("zero-borders", "borders of zeros made a Pad", pad_zero_borders),
    ("group-norms", "GroupNorms decomposed", decompose_group_norms),
    ("layer-norms", "hand-written LayerNorms fused", fuse_layer_norms),
]
