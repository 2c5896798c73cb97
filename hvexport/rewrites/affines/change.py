"""A constant Mul or Add that is being propagated to the weights that will absorb it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from hvexport.graph.data_movement import is_data_movement, touched_axes
from hvexport.graph.edit import attribute, constant, operand
from hvexport.graph.shapes import known_dims
from hvexport.runtime.tensor_spec import Array

Edits = list[Callable[[], None]]
"""Deferred weight updates. They run only once every path is known to absorb its part."""


@dataclass(frozen=True)
class Change:
    pattern: Array
    scales: bool  # multiplies by the pattern; otherwise adds it

    @property
    def neutral(self) -> float:
        return 1.0 if self.scales else 0.0

    @property
    def is_identity(self) -> bool:
        return bool((self.pattern == self.neutral).all())

    def by(self, pattern: Array) -> Change:
        return Change(pattern, self.scales)

    def is_uniform_along(self, axes: Iterable[int]) -> bool:
        return all(self.pattern.shape[axis] == 1 for axis in axes)

    def commutes_with(self, node: ir.Node) -> bool:
        """Whether `node` only selects, pads or averages along axes where the change is uniform."""
        rank = self.pattern.ndim
        if any(len(known_dims(value)) != rank for value in (node.inputs[0], *node.outputs)):
            return False
        listed = constant(operand(node, 1))
        match node.op_type:
            case "Slice" | "Split" | "Gather":
                return is_data_movement(node) and self.is_uniform_along(touched_axes(node))
            case "ReduceMean":
                return listed is not None and listed.size > 0 and self.is_uniform_along(listed)
            case "GlobalAveragePool" | "AveragePool":
                counts_zeros = attribute(node, "count_include_pad") and any(
                    attribute(node, "pads", [])
                )
                return self.is_uniform_along(range(2, rank)) and (self.scales or not counts_zeros)
            case "Pad" if listed is not None and operand(node, 3) is None:
                fill = constant(operand(node, 2))
                zeros = operand(node, 2) is None or (fill is not None and not fill.any())
                copies = attribute(node, "mode", "constant") != "constant"
                padded = np.flatnonzero(listed.reshape(2, -1).any(axis=0))
                harmless = copies or not padded.size or (self.scales and zeros)
                return self.is_uniform_along(padded) and harmless
        return False
