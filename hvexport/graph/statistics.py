"""Graph statistics: the node count, the Transpose count and the highest tensor rank."""

from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class GraphStatistics:
    nodes: int
    transposes: int
    rank: int

    @classmethod
    def of(cls, model: ir.Model) -> GraphStatistics:
        shapes = [v.shape for node in model.graph for v in node.outputs if v.shape is not None]
        transposes = sum(node.op_type == "Transpose" for node in model.graph)
        return cls(len(model.graph), transposes, max(map(len, shapes), default=0))
