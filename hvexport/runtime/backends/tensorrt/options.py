"""The options for building a TensorRT engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from hvexport.runtime.errors import InputError


def _parse_shapes(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    """From texts such as `input=1x3x224x224,1x3x256x256,4x3x512x512`."""
    pairs = [text.partition("=") for text in texts]
    try:
        return {
            name: [[int(size) for size in shape.split("x")] for shape in shapes.split(",")]
            for name, _, shapes in pairs
        }
    except ValueError as error:
        raise InputError(
            "write --shapes as NAME=MIN,USUAL,MAX, as in input=1x3x64x64,1x3x224x224,4x3x512x512"
        ) from error


@dataclass(frozen=True)
class EngineOptions:
    """Stored as a TensorRT candidate's settings. Each field's metadata defines its flag."""

    max_batch: int = field(
        default=16, metadata={"metavar": "N", "help": "TensorRT: the largest batch"}
    )
    shapes: dict[str, list[list[int]]] = field(
        default_factory=dict,
        metadata={
            "metavar": "NAME=MIN,USUAL,MAX",
            "help": "TensorRT: the range of a dynamic input's shape",
            "parse_flags": _parse_shapes,
            "expects": "three shapes for each input, as in {input = [[1, 8], [2, 8], [4, 8]]}",
        },
    )
    workspace_mb: int | None = field(
        default=None, metadata={"metavar": "MB", "help": "TensorRT: the workspace limit"}
    )
    compute_capabilities: list[str] = field(
        default_factory=list,
        metadata={
            "flag": "--compute-capability",
            "metavar": "X.Y",
            "help": "TensorRT-RTX: a GPU to build for. By default, all that it supports",
            "parse_flags": list,
            "expects": 'a list such as ["8.9"]',
        },
    )
