"""Rewrites assignments through a boolean mask as `where`, whose shape is not data-dependent.

    x[mask] = 0              ->  x.copy_(where(mask, 0, x))
    x[mask] = f(y[mask])     ->  x.copy_(where(mask, f(y), x))

The stock translation lists the mask's positions with NonZero, which TensorRT cannot build. An
assignment with one value per selected position, as in `x[mask] = rows`, is left alone.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from hvexport.capture.torch_internals import (
    OpOverload,
    overload_name,
    schema_of,
    statically_known_true,
)

_ATEN = torch.ops.aten
_WRITES = (_ATEN.index_put_.default, _ATEN.index_put.default)


def drop_empty_writes(program: ExportedProgram) -> None:
    """A write to `x[-4:-0]` does nothing, and OpenVINO refuses a scatter of no values."""
    for node in list(program.graph.nodes):
        if node.target in (_ATEN.fill_.Tensor, _ATEN.fill_.Scalar, _ATEN.copy_.default):
            target: Any = node.args[0]
            if any(statically_known_true(size == 0) for size in target.meta["val"].shape):
                node.replace_all_uses_with(target)
                node.graph.erase_node(node)


def select_masked_writes(program: ExportedProgram) -> None:
    for node in list(program.graph.nodes):
        if node.target in _WRITES and len(node.args) == 3 and not node.kwargs:
            _MaskedWrite(node).rewrite()


class _MaskedWrite:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.args: Any = node.args
        self.order = {other: position for position, other in enumerate(node.graph.nodes)}
        self.replaced: list[Node] = []

    def rewrite(self) -> None:
        target, indices, values = self.args
        *skipped, mask = indices
        if any(skipped) or mask is None or mask.meta["val"].dtype != torch.bool:
            return
        self.trailing = target.meta["val"].dim() - len(skipped) - mask.meta["val"].dim()
        if not self._can_expand(values):
            return
        for _ in range(self.trailing):
            mask = self._call(_ATEN.unsqueeze.default, (mask, -1))
        chosen = self._call(_ATEN.where.self, (mask, self._expanded(values), target))
        if self.node.target is _ATEN.index_put_.default:
            chosen = self._call(_ATEN.copy_.default, (target, chosen))
        self.node.replace_all_uses_with(chosen)
        for node in (self.node, *sorted(set(self.replaced), key=self.order.__getitem__)[::-1]):
            if not node.users:
                node.graph.erase_node(node)

    def _can_expand(self, value: Node) -> bool:
        """Whether `value` can be computed for all positions, masked or not."""
        held = value.meta["val"]
        if not isinstance(held, torch.Tensor) or not any(
            not isinstance(size, int) or size != 1
            for size in held.shape[: max(held.dim() - self.trailing, 0)]
        ):
            return not isinstance(held, torch.Tensor) or held.dim() <= self.trailing + 1
        if value.target is _ATEN.index.Tensor:
            source: Any = value.args[0]
            same_shape = str(source.meta["val"].shape) == str(self.args[0].meta["val"].shape)
            return same_shape and value.args[1] == self.args[1] and self._is_unchanged(value)
        functional = _pointwise(value.target)
        return functional is not None and all(map(self._can_expand, value.all_input_nodes))

    def _is_unchanged(self, read: Node) -> bool:
        """Nothing else may be written in place between the masked read and the masked write."""
        between = (
            n for n, at in self.order.items() if self.order[read] < at < self.order[self.node]
        )
        writes = (n for n in between if getattr(schema_of(n.target), "is_mutable", False))
        return all(write.args[0] is read for write in writes)

    def _expanded(self, value: Any) -> Any:
        if not isinstance(value, Node) or not _is_gathered(value, self.args[1]):
            return value
        self.replaced.append(value)
        if value.target is _ATEN.index.Tensor:
            return value.args[0]
        args = tuple(map(self._expanded, value.args))
        return self._call(_pointwise(value.target), args, dict(value.kwargs))

    def _call(self, target: Any, args: Any, kwargs: Any = None) -> Node:
        with self.node.graph.inserting_before(self.node):
            node = self.node.graph.call_function(target, args, kwargs)
        held = torch.fx.map_arg((args, kwargs or {}), lambda item: item.meta["val"])
        with self.args[0].meta["val"].fake_mode:
            node.meta = self.node.meta | {"val": target(*held[0], **held[1])}
        return node


def _is_gathered(value: Node, indices: Any) -> bool:
    if value.target is _ATEN.index.Tensor:
        return bool(value.args[1] == indices)
    pointwise = _pointwise(value.target) is not None
    return pointwise and any(_is_gathered(item, indices) for item in value.all_input_nodes)


def _pointwise(target: Any) -> Any:
    """The out-of-place version of a pointwise operator, or None for any other operator."""
    if not isinstance(target, OpOverload):
        return None
    packet = getattr(_ATEN, target.overloadpacket.__name__.removesuffix("_"), None)
    functional = getattr(packet, overload_name(target), None)
    return functional if functional is not None and torch.Tag.pointwise in functional.tags else None
