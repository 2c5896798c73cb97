"""Whether a graph, as saved, gives the reference's outputs on a real runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from hvexport.capture.places import LINE
from hvexport.jobs.trials import Trial
from hvexport.runtime.errors import InputError
from hvexport.runtime.metrics import Budget, judge
from hvexport.runtime.sessions import SessionError, open_session

CPU_TARGETS = ("onnxruntime", "openvino")
_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes


@dataclass(frozen=True)
class Parity:
    """The worst error on one target, and the first trial that failed, if one did."""

    target: str
    error: float
    failure: str | None = None
    trial: Trial | None = None


def file_bytes(model: ir.Model) -> bytes:
    """The model as a self-contained file, without the source lines that the locator uses."""
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_FILE:
        raise InputError("the weights pass 2 GB, which is the most that one ONNX file can hold")
    proto = ir.to_proto(model)
    for node in proto.graph.node:
        kept = [(entry.key, entry.value) for entry in node.metadata_props if entry.key != LINE]
        del node.metadata_props[:]
        for key, value in kept:
            node.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())


def check(target: str, model: Path | bytes, trials: Sequence[Trial], budget: Budget) -> Parity:
    worst, trial = 0.0, trials[0]
    try:
        session = open_session(target, model)
        for trial in trials:
            verdict = judge(session.run(trial.feeds), trial.expected, "fp32", budget, classes=False)
            worst = max(worst, verdict.error)
            if verdict.failures:
                return Parity(target, worst, f"output {verdict.failures[0]}", trial)
    except SessionError as error:
        return Parity(target, math.inf, str(error), trial)
    return Parity(target, worst)
