"""Makes each pool's windows, divisor and padding explicit.

1. `ceil_mode` and `auto_pad` become end padding.
2. Padding that counts in an average, where windows also overhang it, becomes a Pad.
3. A dilated maximum becomes the maximum of strided slices, and a dilated average a resampling.
4. A pool with none of these is left alone.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, attribute, nodes, operands, replace
from hvexport.rewrites.exact import axes


@dataclass(frozen=True)
class Window:
    """A pool along one axis. `reach` is the end padding `after` plus the `ceil_mode` overhang."""

    size: int | None
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    reach: int

    @property
    def count(self) -> int:
        assert self.size is not None
        span = (self.kernel - 1) * self.dilation + 1
        return (self.size + self.before + self.reach - span) // self.stride + 1


def windows_of(node: ir.Node) -> list[Window] | None:
    """One `Window` per spatial axis, or None if the padding depends on an unknown size."""
    kernels = attribute(node, "kernel_shape")
    rank, shape = len(kernels), operands(node)[0].shape
    strides, dilations = (attribute(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads, auto = attribute(node, "pads", [0] * 2 * rank), attribute(node, "auto_pad", "NOTSET")
    windows = []
    for i, (kernel, stride, dilation) in enumerate(zip(kernels, strides, dilations, strict=True)):
        dim = None if shape is None else shape[i + 2]
        size = dim if isinstance(dim, int) else None
        span, before, after = (kernel - 1) * dilation + 1, pads[i], pads[i + rank]
        if auto.startswith("SAME"):
            if size is None:
                return None
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            before = (total + (auto == "SAME_LOWER")) // 2
            after = total - before
        reach = axes.ceil_padding(after, span, stride) if attribute(node, "ceil_mode") else after
        if size is not None:
            reach = max(after, reach - (size + before + reach - span) % stride)
        windows.append(Window(size, kernel, stride, dilation, before, after, reach))
    return windows


def decompose_pools(model: ir.Model) -> int:
    changes = 0
    for node in nodes(model.graph, "AveragePool", "MaxPool"):
        windows = windows_of(node)
        if windows is None or any(v.uses() or v.is_graph_output() for v in node.outputs[1:]):
            continue
        if any(window.dilation > 1 for window in windows):
            result = _dilated(node, windows)
        elif attribute(node, "ceil_mode") or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
            result = _padded(node, windows)
        else:
            continue
        if result is not None:
            replace(node.outputs[0], result)
            changes += 1
    return changes


def _padded(node: ir.Node, windows: list[Window]) -> ir.Value:
    emit, x = Emitter(node), operands(node)[0]
    before, reach = [w.before for w in windows], [w.reach for w in windows]
    counting = {}
    if node.op_type == "AveragePool":
        counted = attribute(node, "count_include_pad", 0)
        if counted and any(w.reach > w.after for w in windows):
            x = axes.pad(emit, x, before, [w.after for w in windows])
            before, reach, counted = [0] * len(windows), [w.reach - w.after for w in windows], 0
        counting = {"count_include_pad": counted}
    kernels, strides = [w.kernel for w in windows], [w.stride for w in windows]
    pads = before + reach
    return emit(node.op_type, x, kernel_shape=kernels, strides=strides, pads=pads, **counting)


def _dilated(node: ir.Node, windows: list[Window]) -> ir.Value | None:
    emit, x = Emitter(node), operands(node)[0]
    if x.dtype != ir.DataType.FLOAT:
        return None
    if node.op_type == "MaxPool":
        x = axes.pad(emit, x, [w.before for w in windows], [w.reach for w in windows], -np.inf)
        for axis, w in enumerate(windows, 2):
            best = None
            for step in range(w.kernel):
                end = (step + 1 - w.kernel) * w.dilation or axes.TO_THE_END
                tap = emit("Slice", x, [step * w.dilation], [end], [axis], [w.stride])
                best = tap if best is None else emit("Max", best, tap)
            x = best or x
        return x
    sizes = axes.static_sizes(x, 2)
    if sizes is None:
        return None
    for axis, (size, w) in enumerate(zip(sizes, windows, strict=True), -len(windows)):
        table, inside = axes.window_table(size, w.count, w.kernel, w.stride, w.before, w.dilation)
        counted = table < size + w.after if attribute(node, "count_include_pad") else inside
        members = (table[:, :, None] == np.arange(size)).sum(1)
        x = axes.resample(emit, x, axis, members / counted.sum(1, keepdims=True))
    return x
