"""Gives a scan output to a Loop that appends one row per iteration to a loop-carried tensor.

    Loop(rows: Concat(rows, row))    ->    Concat(rows, Loop(scan: row))

OpenVINO rejects a loop-carried tensor that grows. Mask R-CNN pastes its masks in such a loop. A
loop whose body also reads the accumulated rows is left alone.
"""

import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, operands, redirect, sole_consumer


def scan_appended_rows(model: ir.Model) -> int:
    changes = 0
    for loop in nodes(model.graph, "Loop"):
        body, initial = attribute(loop, "body"), operands(loop)[-1]
        # Scan outputs follow the carried ones, so the last carried one can stay in its place.
        if not loop.inputs[0] or len(body.inputs) < 3 or len(body.outputs) != len(body.inputs) - 1:
            continue
        append = sole_consumer(body.inputs[-1], "Concat")
        if append is None or append.outputs[0] is not body.outputs[-1] or append.outputs[0].uses():
            continue
        rows, row, *more = operands(append)
        one_row = row.shape is not None and row.shape[0] == 1 and row.graph is body
        if more or rows is not body.inputs[-1] or attribute(append, "axis") != 0 or not one_row:
            continue
        body.outputs[-1] = row
        body.remove(append, safe=True)
        body.inputs.pop()
        loop.resize_inputs(len(loop.inputs) - 1)
        _join(loop, initial)
        changes += 1
    if changes:
        model.graph.sort()
    return changes


def _join(loop: ir.Node, initial: ir.Value) -> None:
    emit, scanned = Emitter(loop), loop.outputs[-1]
    # After zero iterations, OpenVINO returns an earlier run's rows, and a row's shape is unknown.
    cut = emit.node("Slice", [None, [0], emit("Reshape", loop.inputs[0], [1]), [0]])
    count, row_shape = emit("Shape", cut.outputs[0], end=1), emit("Shape", initial, start=1)
    rows = emit("Reshape", cut.outputs[0], emit("Concat", count, row_shape, axis=0), allowzero=1)
    redirect(scanned, emit("Concat", initial, rows, axis=0))
    scanned.shape = None
    cut.replace_input_with(0, scanned)
