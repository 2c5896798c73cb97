"""Finds the first line of a PyTorch model whose result is missing from the captured graph.

The model runs eagerly, since a second trace would take the same wrong branch as the first. Results
are matched to the graph's values by their fingerprints, so their names do not matter.
"""

import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from hvexport.capture.locations import SourceLocation, location_in, module_paths
from hvexport.capture.value_reads import tensors_in
from hvexport.export.fingerprint import Fingerprint
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.sources.source import Source


@dataclass(frozen=True, eq=False)
class _Result:
    order: int
    location: SourceLocation
    size: int
    fingerprint: Fingerprint
    parents: list[_Result]


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.paths, self.count = module_paths(model), 0
        self.results: Any = WeakTensorKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        parents = [self.results[t] for t in tensors_in((args, kwargs)) if t in self.results]
        returned = func(*args, **kwargs or {})
        written = args[0] if getattr(func, "__name__", "") == "__setitem__" else returned
        if parents and (tensors := tensors_in(written)):
            location = location_in(traceback.walk_stack(sys._getframe()), self.paths)
            for tensor in tensors:
                self.note(tensor, location or SourceLocation("", None), parents)
        return returned

    def note(self, tensor: torch.Tensor, location: SourceLocation, parents: list[_Result]) -> None:
        self.count += 1
        values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()
        self.results[tensor] = _Result(
            self.count, location, values.size, Fingerprint.of(values), parents
        )


def divergence_in_capture(
    source: Source, model: ir.Model, feeds: Feeds, tolerance: float
) -> SourceLocation | None:
    assert source.module is not None and source.forward is not None
    made = [v for node in model.graph for v in node.outputs if isinstance(v.type, ir.TensorType)]
    fingerprints = defaultdict(list)
    for array in (*feeds.values(), *Evaluator(model, made)(feeds)):
        fingerprints[array.size].append(Fingerprint.of(array))

    recorder = _Recorder(source.module)
    tensors = {name: torch.tensor(array) for name, array in feeds.items()}
    for tensor in tensors.values():
        recorder.note(tensor, SourceLocation("", None), [])
    with torch.no_grad(), recorder:
        outputs = source.forward(list(tensors.values()))

    # Walk back from the outputs through wrong results only, since an unused result does no harm.
    pending = [recorder.results[t] for t in outputs.values() if t in recorder.results]
    seen, wrong = set(), []
    while pending:
        result = pending.pop()
        if result in seen:
            continue
        seen.add(result)
        if all(result.fingerprint.distance(s) > tolerance for s in fingerprints[result.size]):
            wrong.append(result)
            pending += result.parents
    return min(wrong, key=lambda result: result.order).location if wrong else None
