"""Rewrites without which some target would refuse the graph or compute it wrongly."""

from collections.abc import Callable

import onnx_ir as ir

# (name, effect, function), in the order in which they run
EXACT: list[tuple[str, str, Callable[[ir.Model], int]]] = []
