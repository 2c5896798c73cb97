"""Merges consecutive Transposes. Layout leaves such pairs so that `hoist_rows` can move one."""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, producer, replace, sole_consumer


def join_transposes(model: ir.Model) -> int:
    joined = 0
    for second in nodes(model.graph, "Transpose"):
        first = producer(second.inputs[0], "Transpose")
        if first is None or not sole_consumer(first.outputs[0]):
            continue
        inner, outer = attribute(first, "perm"), attribute(second, "perm")
        if inner is not None and outer is not None:
            perm = [inner[axis] for axis in outer]
            replace(second.outputs[0], Emitter(second)("Transpose", first.inputs[0], perm=perm))
            joined += 1
    return joined
