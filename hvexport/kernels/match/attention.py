"""Attention: a product, constant scales and biases, a softmax and another product, as one operator.

The scores are never stored. A mask that is computed from the input, or scores that something else
reads, are left alone, and become separate operators.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from hvexport.graph.attention import attention_from
from hvexport.graph.edit import attribute, constant, operands
from hvexport.graph.shapes import dims, one_sample
from hvexport.kernels.match.builder import Builder, Ids
from hvexport.kernels.program import Attention, Result, Rows
from hvexport.runtime.tensor_spec import Array


@dataclass
class AttentionPattern:
    nodes: list[ir.Node]
    """From the first product to the second."""
    scale: float = 1.0
    bias: Array = field(default_factory=lambda: np.zeros((), np.float32))
    """Flat, in the order of the scores."""


def find_attention(first: ir.Node) -> AttentionPattern | None:
    found, value = attention_from(first), first.outputs[0]
    if found is None or len(scores := dims(value) or ()) < 2:
        return None
    pattern, softmax_seen = AttentionPattern([first, *found.between, found.mix]), False
    for node in found.between:
        if not (sizes := dims(node.outputs[0])):
            return None
        other = next((constant(v) for v in operands(node) if v is not value), None)
        if node.op_type == "Softmax" and not softmax_seen:
            is_last = attribute(node, "axis", -1) % len(sizes) == len(sizes) - 1
            if sizes[-1] != scores[-1] or not is_last:
                return None
            softmax_seen = True
        elif node.op_type != "Reshape":
            if softmax_seen or other is None or sizes != dims(value):
                return None
            if node.op_type == "Add":
                pattern.bias = pattern.bias + np.broadcast_to(other, one_sample(sizes)).ravel()
            elif node.op_type == "Mul" and other.size == 1:
                pattern.scale *= other.item()
                pattern.bias = pattern.bias * other.item()
            else:
                return None
        value = node.outputs[0]
    weights, result = dims(value) or (), dims(found.mix.outputs[0]) or ()
    return pattern if weights[-2:] == scores[-2:] and result[:-1] == weights[:-1] else None


def attention(builder: Builder, pattern: AttentionPattern, query: Ids, key: Ids, value: Ids) -> Ids:
    """`key` is transposed, as the first product takes it."""
    first, second = (one_sample(dims(pattern.nodes[n].outputs[0]) or ()) for n in (0, -1))

    def heads(x: Ids, batch: tuple[int, ...]) -> Rows:
        starts = builder.rows(x.reshape(-1, x.shape[-1])).starts.reshape(x.shape[:-1])
        return Rows(
            np.broadcast_to(starts, (*batch, x.shape[-2])).reshape(-1, x.shape[-2]), x.shape[-1]
        )

    queries, keys = heads(query, first[:-2]), heads(key.swapaxes(-1, -2), first[:-2])
    values, count = heads(value, second[:-2]), len(queries.starts)
    # Each result goes where its query lies, so the tokens keep their order through the block.
    ranks = np.argsort(np.argsort(queries.starts, axis=None, kind="stable")).reshape(count, -1)
    side_by_side = max(builder.program.owner(int(queries.starts.max())).width // queries.width, 1)
    side_by_side = int(np.gcd(side_by_side, ranks.size))
    result = builder.program.new_tensor(ranks.size // side_by_side, side_by_side * values.width)
    destination = Rows(result.base + ranks * values.width, values.width)
    biases, index = (
        _distinct(pattern.bias.reshape(count, queries.taps, -1))
        if pattern.bias.ndim
        else (None, np.zeros(count, int))
    )
    operator = Attention(
        rows=count,
        width=values.width,
        module=builder.module,
        outputs={result: Result()},
        query=queries,
        key=keys,
        value=values,
        destination=destination,
        scale=pattern.scale,
        biases=biases,
        bias_index=index,
    )
    builder.program.operators.append(operator)
    return np.asarray(destination.starts[..., None] + np.arange(values.width)).reshape(second)


def _distinct(biases: Array) -> tuple[Array, Array]:
    """Most windows share their bias."""
    numbers: dict[bytes, int] = {}
    index = np.array([numbers.setdefault(bias.tobytes(), len(numbers)) for bias in biases])
    return biases[np.unique(index, return_index=True)[1]], index
