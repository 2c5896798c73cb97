"""Required rewrites: without them, some target would reject the graph or compute a wrong result."""

from collections.abc import Callable

import onnx_ir as ir

from hvexport.rewrites.exact.fold import spell_out_folds
from hvexport.rewrites.exact.group_norm import spell_out_group_norms
from hvexport.rewrites.exact.layer_norm import fuse_layer_norms
from hvexport.rewrites.exact.loops import scan_appended_rows
from hvexport.rewrites.exact.padding import spell_out_pads
from hvexport.rewrites.exact.pool_indices import spell_out_indices
from hvexport.rewrites.exact.pools import spell_out_pools
from hvexport.rewrites.exact.resize import spell_out_resizes
from hvexport.rewrites.exact.zero_borders import pad_zero_borders

# (name, effect, function), in the order in which they run
EXACT: list[tuple[str, str, Callable[[ir.Model], int]]] = [
    ("pool-indices", "pool indices and unpools spelled out", spell_out_indices),
    ("pools", "pools given explicit windows and padding", spell_out_pools),
    ("resizes", "resizes given explicit weights", spell_out_resizes),
    ("folds", "folds spelled out", spell_out_folds),
    ("pads", "circular or negative pads spelled out", spell_out_pads),
    ("loops", "loops that append given a scan output", scan_appended_rows),
    ("zero-borders", "borders of zeros made a Pad", pad_zero_borders),
    ("group-norms", "GroupNorms put in a safe form", spell_out_group_norms),
    ("layer-norms", "hand-written LayerNorms fused", fuse_layer_norms),
]
