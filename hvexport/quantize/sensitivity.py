"""How much of each approximation's error reaches the model's outputs."""

import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import IO, TypeVar

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, operands, quantize_and_back, redirect
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.quantize.activations import Approximation, find_activations
from hvexport.quantize.plan import RoundedPoint, equalized, planned_points
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import track
from hvexport.runtime.tasks.output_error import OutputError

Key = TypeVar("Key", bound=Hashable)
Rough = dict[ir.Value, ir.Value]
"""For each value that an approximation changes, what it would be."""
Places = dict[Key, list[str | None]]
"""The names of the values that each approximation changes."""


def point_errors(
    model: ir.Model,
    plan: Mapping[str, RoundedPoint],
    batches: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[str, float]:
    def quantized(copy: ir.Model) -> dict[str, Rough]:
        found = {}
        for point in planned_points(copy, plan):
            emit, rounded = Emitter(point.layers[0].node), plan[point.key]
            source = quantize_and_back(
                emit, equalized(emit, point, rounded)[0], rounded.range.levels
            )
            found[point.key] = {
                layer.output: layer.copy(
                    emit, source, layer.dequantized(emit, own.whole, own.steps), own.bias
                )
                for layer, own in zip(point.layers, rounded.layers.values(), strict=True)
            }
        return found

    return _output_errors(model, quantized, batches, scores, "ranking layers")


def approximation_errors(
    model: ir.Model,
    approximations: Mapping[str, Sequence[Approximation]],
    batches: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[tuple[str, Approximation], float]:
    def imitated(copy: ir.Model) -> dict[tuple[str, Approximation], Rough]:
        return {
            (own.key, approximation): {own.last.outputs[0]: own.imitated(approximation)[-1]}
            for own in find_activations(copy.graph)
            for approximation in approximations.get(own.key, ())
        }

    return _output_errors(model, imitated, batches, scores, "ranking activations")


def _output_errors(
    model: ir.Model,
    approximate: Callable[[ir.Model], dict[Key, Rough]],
    batches: Sequence[Feeds],
    scores: Sequence[str],
    activity: str,
) -> dict[Key, float]:
    """For each approximation, the squared relative error of the worst output with it alone.

    One run gives the error of each where it arises. Then each is added to the float model, which
    runs on from there. The errors wait on disk, so that the two models are not open together.
    """
    with tempfile.TemporaryFile() as errors:
        release_memory()
        places = _write_local_errors(model.clone(), approximate, batches, errors)
        release_memory()
        errors.seek(0)
        return _propagated(model, places, track(batches, activity), scores, errors)


def _propagated(
    model: ir.Model,
    places: Places[Key],
    batches: Iterable[Feeds],
    scores: Sequence[str],
    errors: IO[bytes],
) -> dict[Key, float]:
    probed = model.clone()
    inlets = _inlets(probed, {name for names in places.values() for name in names})
    outputs = _smooth_outputs(probed.graph)
    run = Evaluator(probed, outputs)
    release_memory()
    silent = {name: np.zeros((), np.float32) for name in inlets.values()}
    found = {key: [OutputError(value.name in scores) for value in outputs] for key in places}
    for feeds in batches:
        state = run.state({**feeds, **silent})
        clean = [np.nan_to_num(array, posinf=0, neginf=0) for array in run.values(state)]
        for key, names in places.items():
            noise = {inlets[name]: pickle.load(errors) for name in names}
            noisy = run.values(run.state(noise, state))
            for error, got, right in zip(found[key], noisy, clean, strict=True):
                # An output of another length counts as wholly lost.
                got = got if got.shape == right.shape else np.zeros_like(right)
                error.add(np.nan_to_num(got, posinf=0, neginf=0), right)
    return {key: max((e.value() for e in own), default=0.0) ** 2 for key, own in found.items()}


def _smooth_outputs(graph: ir.Graph) -> list[ir.Value]:
    """The float outputs, and in place of a label map or a mask the floats that decide it."""
    found, seen, pending = [], set[ir.Value](), list(graph.outputs)
    while pending:
        value = pending.pop(0)
        node = value.producer()
        if value in seen or node is None or node.op_type in ("Shape", "Size"):
            continue
        seen.add(value)
        if value.dtype == ir.DataType.FLOAT:
            found.append(value)
        else:
            pending += operands(node)
    return found


def _write_local_errors(
    copy: ir.Model,
    approximate: Callable[[ir.Model], dict[Key, Rough]],
    batches: Iterable[Feeds],
    errors: IO[bytes],
) -> Places[Key]:
    """For each batch in turn, writes the change in each of the places, in their order."""
    found, differences = approximate(copy), []
    for exact, rough in (pair for own in found.values() for pair in own.items()):
        node = exact.producer()
        assert node is not None
        differences.append(Emitter(node)("Sub", rough, exact))
    copy.graph.sort()
    find = Evaluator(copy, differences)
    for feeds in batches:
        for difference in find(feeds):
            pickle.dump(difference, errors, pickle.HIGHEST_PROTOCOL)
    return {key: [value.name for value in own] for key, own in found.items()}


def _inlets(model: ir.Model, names: set[str | None]) -> dict[str | None, str]:
    """Adds a new graph input to each of the named values."""
    inlets = {}
    for node in list(model.graph):
        if (name := (value := node.outputs[0]).name) in names:
            inlets[name] = f"noise of {name}"
            inlet = ir.val(inlets[name], ir.DataType.FLOAT)
            add = Emitter(node).node("Add", [None, inlet])
            redirect(value, add.outputs[0])
            add.replace_input_with(0, value)
            model.graph.inputs.append(inlet)
    model.graph.sort()
    return inlets
