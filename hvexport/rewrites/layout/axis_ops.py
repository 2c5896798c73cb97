"""Layout rules for Slice, Split, Gather, Concat and Pad.

These only need each axis that they act on to be a single dimension, anywhere in the stored tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import attribute, constant, operand, operands
from hvexport.graph.shapes import BATCH, Dims, known_dims, shaped
from hvexport.rewrites.layout.storage import Storage, runs
from hvexport.rewrites.layout.view import Digit, Layout, View, home_order, rehomed


@dataclass(frozen=True)
class Frame:
    """The layout closest to a view's own in which each of the given axes is a single dimension."""

    layout: Layout
    shape: list[int]
    places: dict[int, int]  # for each given axis, its index in `shape`

    @classmethod
    def of(cls, view: View, axes: Sequence[int]) -> Self:
        layout = view.layout
        if not all(_is_contiguous(layout, view.along(axis)) for axis in axes):
            layout = home_order(layout)
        for axis in sorted(axes):
            own = [index for index, digit in enumerate(layout) if digit.axis == axis]
            if own:
                index, home = own[-1], layout[own[-1]].home
            else:  # an axis of size 1 goes in front of the axes that follow it
                later = (i for i, digit in enumerate(layout) if digit.axis > axis)
                index = next(later, len(layout))
                home = layout[index].home if index < len(layout) else 0
            layout = [
                *(digit for digit in layout[:index] if digit.axis != axis),
                Digit(axis, 1, view.dims[axis], 0, home),
                *(digit for digit in layout[index:] if digit.axis != axis),
            ]
        kinds = [digit.axis if digit.axis in axes else None for digit in layout]
        shape = runs(layout, kinds, known_dims(view.base))
        if sorted(kind for _, kind in shape if kind is not None) != sorted(axes):
            shape = runs(layout, kinds, (0,))
        places = {kind: index for index, (_, kind) in enumerate(shape) if kind is not None}
        return cls(layout, [size for size, _ in shape], places)

    def resized(self, sizes: Dims) -> Frame:
        """The frame of a tensor whose sizes differ only along the given axes."""
        shape = list(self.shape)
        for axis, place in self.places.items():
            shape[place] = sizes[axis]
        layout = [
            replace(d, size=sizes[d.axis]) if d.axis in self.places else d for d in self.layout
        ]
        return Frame(rehomed(layout), shape, self.places)

    def read(self, storage: Storage, view: View) -> ir.Value:
        frame = self.resized(view.dims)
        return storage.arrange(view, frame.layout, frame.shape)

    def view(self, result: ir.Value, sizes: Dims, like: ir.Value) -> View:
        frame = self.resized(sizes)
        return View.stored(shaped(result, frame.shape, like), sizes, frame.layout)


def _is_contiguous(layout: Layout, digits: Layout) -> bool:
    start = layout.index(digits[0]) if digits else 0
    return layout[start : start + len(digits)] == digits


def _frame(storage: Storage, view: View, axes: Sequence[int]) -> Frame | None:
    if not axes or any(view.dims[axis] % BATCH == 0 for axis in axes):
        return None
    frame = Frame.of(view, axes)
    return frame if len(frame.shape) <= storage.style.max_rank else None


def _define(storage: Storage, frame: Frame, output: ir.Value, result: ir.Value) -> None:
    storage.views[output] = frame.view(result, known_dims(output), output)


def _listed_axes(value: ir.Value | None, count: int, rank: int) -> list[int]:
    if value is None:
        return list(range(count))
    listed = constant(value)
    return [] if listed is None else [int(axis) % rank for axis in listed]


def _slice(storage: Storage, node: ir.Node) -> bool:
    view = storage.view(node.inputs[0])
    if any(constant(value) is None for value in operands(node)[1:]):
        return False
    axes = _listed_axes(operand(node, 3), known_dims(node.inputs[1])[0], len(view.dims))
    if (frame := _frame(storage, view, axes)) is None:
        return False
    places = np.array([frame.places[axis] for axis in axes])
    source, (starts, ends) = frame.read(storage, view), node.inputs[1:3]
    steps = operands(node)[4:] if operand(node, 3) else [operand(node, 4)]
    result = storage.emit("Slice", source, starts, ends, places, *filter(None, steps))
    _define(storage, frame, node.outputs[0], result)
    return True


def _split(storage: Storage, node: ir.Node) -> bool:
    view = storage.view(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(view.dims)
    if (frame := _frame(storage, view, [axis])) is None:
        return False
    lengths = np.array([known_dims(output)[axis] for output in node.outputs])
    split = storage.emit.node(
        "Split", [frame.read(storage, view), lengths], len(lengths), axis=frame.places[axis]
    )
    for output, result in zip(node.outputs, split.outputs, strict=True):
        _define(storage, frame, output, result)
    return True


def _gather(storage: Storage, node: ir.Node) -> bool:
    view, output = storage.view(node.inputs[0]), node.outputs[0]
    axis, indices = attribute(node, "axis", 0) % len(view.dims), constant(node.inputs[1])
    if indices is None or (frame := _frame(storage, view, [axis])) is None:
        return False
    source, place = frame.read(storage, view), frame.places[axis]
    indices = indices.ravel() % view.dims[axis]
    if indices.size == 1:
        start = indices.astype(np.int64)
        result = storage.emit("Slice", source, start, start + 1, [place])
    else:
        result = storage.emit("Gather", source, indices, axis=place)
    sizes = (*view.dims[:axis], indices.size, *view.dims[axis + 1 :])
    storage.views[output] = storage.reshaped(frame.view(result, sizes, output), known_dims(output))
    return True


def _concat(storage: Storage, node: ir.Node) -> bool:
    views, output = [storage.view(value) for value in node.inputs], node.outputs[0]
    axis = attribute(node, "axis") % len(views[0].dims)
    leader = storage.leader([view for view in views if view.dims[axis] > 1] or views)
    if known_dims(output)[axis] >= BATCH or (frame := _frame(storage, leader, [axis])) is None:
        return False
    parts = [frame.read(storage, view) for view in views]
    _define(storage, frame, output, storage.emit("Concat", *parts, axis=frame.places[axis]))
    return True


def _pad(storage: Storage, node: ir.Node) -> bool:
    view, pads = storage.view(node.inputs[0]), constant(node.inputs[1])
    if pads is None:
        return False
    axes = _listed_axes(operand(node, 3), len(view.dims), len(view.dims))
    margins = {a: pair for a, pair in zip(axes, pads.reshape(2, -1).T, strict=False) if pair.any()}
    if (frame := _frame(storage, view, list(margins))) is None:
        return False
    placed = np.zeros((2, len(frame.shape)), np.int64)
    for axis, pair in margins.items():
        placed[:, frame.places[axis]] = pair
    fill = [] if operand(node, 2) is None else [storage.dense(storage.view(node.inputs[2]))]
    mode = attribute(node, "mode", "constant")
    result = storage.emit("Pad", frame.read(storage, view), placed.ravel(), *fill, mode=mode)
    _define(storage, frame, node.outputs[0], result)
    return True


RULES = {"Slice": _slice, "Split": _split, "Gather": _gather, "Concat": _concat, "Pad": _pad}
