"""Measures how much each quantization point or activation approximation changes the outputs."""

import pickle
import tempfile
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import call
from typing import IO

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, quantize_and_back, redirect
from hvexport.graph.evaluate import Evaluator, Feeds
from hvexport.graph.layers import layers
from hvexport.quantize.activations import Approximation, find_activations
from hvexport.quantize.plan import RoundedPoint, equalized, planned_points
from hvexport.quantize.points import QuantizationPoint
from hvexport.quantize.tails import Tail
from hvexport.quantize.threads import parallel_map, workers
from hvexport.runtime.machine import usable_cores
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import track
from hvexport.runtime.tasks.output_error import OutputError
from hvexport.runtime.tensor_spec import Array

# Before an NMS, a tensor under this share of the largest counts for less, in proportion. A coarse
# pyramid level has too few values for a reliable error, and gives few of the detections.
_SMALL_SHARE = 0.1
_COSTLY_STAGES, _FEWEST_STAGE_MACS = 12, 1e9

Replacements = dict[ir.Value, ir.Value]
"""Maps each exact value to its quantized or approximated replacement."""
type ChangedValues[Key] = dict[Key, list[str | None]]
"""The names of the values that each quantization point or approximation changes."""


def point_errors(
    model: ir.Model,
    plans: Sequence[Mapping[str, RoundedPoint]],
    batches: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[tuple[str, int], float]:
    """By point and by the index of its plan. All plans must have the same points."""

    def quantized(copy: ir.Model) -> dict[tuple[str, int], Replacements]:
        return {
            (point.key, index): _quantized(point, plan[point.key])
            for point in planned_points(copy, plans[0])
            for index, plan in enumerate(plans)
        }

    return _output_errors(model, quantized, batches, scores, "ranking layers")


def _quantized(point: QuantizationPoint, rounded: RoundedPoint) -> Replacements:
    emit = Emitter(point.layers[0].node)
    source = quantize_and_back(emit, equalized(emit, point, rounded)[0], rounded.range.levels)
    return {
        layer.output: layer.copy(
            emit, source, layer.dequantized(emit, own.whole, own.steps), own.bias
        )
        for layer, own in zip(point.layers, rounded.layers.values(), strict=True)
    }


def approximation_errors(
    model: ir.Model,
    approximations: Mapping[str, Sequence[Approximation]],
    batches: Sequence[Feeds],
    scores: Sequence[str],
) -> dict[tuple[str, Approximation], float]:
    def approximated(copy: ir.Model) -> dict[tuple[str, Approximation], Replacements]:
        return {
            (own.key, approximation): {
                own.last.outputs[0]: own.emit_approximation(approximation)[-1]
            }
            for own in find_activations(copy.graph)
            for approximation in approximations.get(own.key, ())
        }

    return _output_errors(model, approximated, batches, scores, "ranking activations")


def _output_errors[Key: Hashable](
    model: ir.Model,
    approximate: Callable[[ir.Model], dict[Key, Replacements]],
    batches: Sequence[Feeds],
    scores: Sequence[str],
    activity: str,
) -> dict[Key, float]:
    """For each change applied alone, the squared relative error of the worst output.

    A first run records each change's local error. Each error is then injected into the float model,
    which is rerun from that point. The errors are kept on disk, so that the two models are never
    open together.
    """
    with tempfile.TemporaryFile() as errors:
        release_memory()
        changed = _write_local_errors(model.clone(), approximate, batches, errors)
        release_memory()
        errors.seek(0)
        return _propagated(model, changed, track(batches, activity), scores, errors)


def _propagated[Key: Hashable](
    model: ir.Model,
    changed: ChangedValues[Key],
    batches: Iterable[Feeds],
    scores: Sequence[str],
    errors: IO[bytes],
) -> dict[Key, float]:
    probed = model.clone()
    noise_inputs = _add_noise_inputs(probed, {name for names in changed.values() for name in names})
    tail = Tail(probed.graph, scores)
    found = {
        key: {
            value: OutputError(value.name in scores)
            for value in tail.stable_outputs(noise_inputs[name] for name in names)
        }
        for key, names in changed.items()
    }
    outputs = list(dict.fromkeys(value for own in found.values() for value in own))
    # Small operators gain little from more threads, so several changes run side by side instead.
    threads = max(usable_cores() // workers(), 1)
    run = Evaluator(probed, outputs, threads=threads, breaks=_costly_breaks(probed.graph))
    release_memory()
    no_noise = {value.name or "": np.zeros((), np.float32) for value in noise_inputs.values()}

    def propagate(state: Feeds, clean: dict[ir.Value, Array], key: Key, noise: Feeds) -> None:
        noisy = dict(zip(outputs, run.values(run.state(noise, state)), strict=True))
        for value, error in found[key].items():
            got, expected = noisy[value], clean[value]
            # An output whose shape changed counts as entirely wrong.
            got = got if got.shape == expected.shape else np.zeros_like(expected)
            error.add(_finite(got), expected)

    def runs(state: Feeds) -> Iterator[Callable[[], None]]:
        clean = dict(zip(outputs, map(_finite, run.values(state)), strict=True))
        for key, names in changed.items():
            noise = {noise_inputs[name].name or "": pickle.load(errors) for name in names}
            yield partial(propagate, state, clean, key, noise)

    for feeds in batches:
        parallel_map(call, runs(run.state({**feeds, **no_noise})))
    sizes = {value: error.count for own in found.values() for value, error in own.items()}
    large = max(_SMALL_SHARE * max(sizes.values(), default=0), 1)
    weights = {v: 1 if v.is_graph_output() else min(size / large, 1) for v, size in sizes.items()}
    return {
        key: max((weights[value] * error.value() ** 2 for value, error in own.items()), default=0.0)
        for key, own in found.items()
    }


def _costly_breaks(graph: ir.Graph) -> set[ir.Node]:
    """Layers that divide the MACs evenly, so that a rerun skips most of the work before it."""
    found = list(layers(graph))
    done = list(accumulate((layer.macs for layer in found), initial=0))
    share = max(done[-1] / _COSTLY_STAGES, _FEWEST_STAGE_MACS)
    steps = zip(found[1:], pairwise(done), strict=False)
    return {layer.node for layer, (before, after) in steps if before // share < after // share}


def _finite(array: Array) -> Array:
    return np.nan_to_num(array, posinf=0, neginf=0)


def _write_local_errors[Key: Hashable](
    copy: ir.Model,
    approximate: Callable[[ir.Model], dict[Key, Replacements]],
    batches: Iterable[Feeds],
    errors: IO[bytes],
) -> ChangedValues[Key]:
    """Writes each changed value's error to `errors`, by batch and then in the returned order."""
    found, differences = approximate(copy), []
    for exact, replacement in (pair for own in found.values() for pair in own.items()):
        node = exact.producer()
        assert node is not None
        differences.append(Emitter(node)("Sub", replacement, exact))
    copy.graph.sort()
    find = Evaluator(copy, differences)
    for feeds in batches:
        for difference in find(feeds):
            pickle.dump(difference, errors, pickle.HIGHEST_PROTOCOL)
    return {key: [value.name for value in own] for key, own in found.items()}


def _add_noise_inputs(model: ir.Model, names: set[str | None]) -> dict[str | None, ir.Value]:
    """Adds a new graph input onto each named value, for injecting noise."""
    noise_inputs = {}
    for node in list(model.graph):
        if (name := (value := node.outputs[0]).name) in names:
            noise_input = noise_inputs[name] = ir.val(f"noise of {name}", ir.DataType.FLOAT)
            add = Emitter(node).node("Add", [None, noise_input])
            redirect(value, add.outputs[0])
            add.replace_input_with(0, value)
            model.graph.inputs.append(noise_input)
    model.graph.sort()
    return noise_inputs
