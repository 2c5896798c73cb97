"""Packs the short rows of a broadcast Mul or Add, whose cost is per row and not per element.

    (rows, C) * (C,)    ->    (rows / p, p C) * the same values repeated p times

A tensor with few rows, or with rows that are already long, is left alone.
"""

from math import prod

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, constant, nodes, operands, replace
from hvexport.graph.shapes import dims, reshape
from hvexport.targets.passes.packing import rows_per_pack

_MIN_ROWS, _LONGEST_SHORT_ROW, _PACKED_ROW = 512, 96, 2048


def pack_broadcasts(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "Mul", "Add"):
        (source, factors), sizes = operands(node), dims(node.outputs[0])
        if not sizes or dims(source) != sizes or not 1 < (width := sizes[-1]) <= _LONGEST_SHORT_ROW:
            continue
        if (own := dims(factors)) is None or own[-1:] != (width,) or prod(own) != width:
            continue
        if (count := rows_per_pack(sizes, _MIN_ROWS, _PACKED_ROW // width)) == 1:
            continue
        emit = Emitter(node)
        if (array := constant(factors)) is None:
            repeated = emit("Tile", reshape(emit, factors, [width]), [count])
        else:
            repeated = emit.const(np.tile(array.ravel(), count))
        packed = reshape(emit, source, [prod(sizes) // (count * width), count * width])
        replace(node.outputs[0], reshape(emit, emit(node.op_type, packed, repeated), sizes))
        changes += 1
    return changes
