"""How much of each approximation's error reaches the model's outputs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, redirect
from hvexport.graph.evaluate import Feeds, evaluator
from hvexport.quantize.activations import StandIn, find_activations
from hvexport.quantize.plan import RoundedSite, equalised, planned_sites
from hvexport.runtime.progress import track

Key = TypeVar("Key", bound=Hashable)
Rough = dict[ir.Value, ir.Value]
"""For each value that an approximation changes, what it would be."""


def site_errors(
    model: ir.Model, plan: Mapping[str, RoundedSite], batches: Sequence[Feeds]
) -> dict[str, float]:
    def quantized(copy: ir.Model) -> dict[str, Rough]:
        found = {}
        for site in planned_sites(copy, plan):
            emit, rounded = Emitter(copy.graph[-1]), plan[site.key]
            levels = rounded.range.levels
            whole = emit("QuantizeLinear", equalised(emit, site, rounded)[0], *levels)
            source = emit("DequantizeLinear", whole, *levels)
            found[site.key] = {
                layer.output: layer.copy(emit, source, own.weight, own.bias)
                for layer, own in zip(site.layers, rounded.layers.values(), strict=True)
            }
        return found

    return _output_errors(model, quantized, track(batches, "ranking layers"))


def stand_in_errors(
    model: ir.Model, stand_ins: Mapping[str, Sequence[StandIn]], batches: Sequence[Feeds]
) -> dict[tuple[str, StandIn], float]:
    def imitated(copy: ir.Model) -> dict[tuple[str, StandIn], Rough]:
        return {
            (own.key, stand_in): {own.last.outputs[0]: own.imitated(stand_in)[-1]}
            for own in find_activations(copy.graph)
            for stand_in in stand_ins.get(own.key, ())
        }

    return _output_errors(model, imitated, track(batches, "ranking activations"))


def _output_errors(
    model: ir.Model, approximate: Callable[[ir.Model], dict[Key, Rough]], batches: Iterable[Feeds]
) -> dict[Key, float]:
    """For each approximation, the squared relative error of the worst output with it alone.

    One run gives the error of each where it arises. Then one run each adds that to the float model.
    """
    local, probed = model.clone(), model.clone()
    rough, emit = approximate(local), Emitter(local.graph[-1])
    pairs = [(key, exact, value) for key, own in rough.items() for exact, value in own.items()]
    differences = [emit("Sub", value, exact) for _, exact, value in pairs]
    local.graph.sort()
    inlets = _inlets(probed, {exact.name for _, exact, _ in pairs})
    outputs = [value for value in probed.graph.outputs if value.dtype == ir.DataType.FLOAT]
    find, run = evaluator(local, differences), evaluator(probed, outputs)
    silent = {name: np.zeros((), np.float32) for name in inlets.values()}
    squares = {key: np.zeros(len(outputs)) for key in rough}
    norms = np.full(len(outputs), 1e-30)
    for feeds in batches:
        errors = {pair[:2]: error for pair, error in zip(pairs, find(feeds), strict=True)}
        clean = [np.nan_to_num(array, posinf=0, neginf=0) for array in run({**feeds, **silent})]
        norms += [np.square(array).sum() for array in clean]
        for key, own in rough.items():
            noisy = run({**feeds, **silent, **{inlets[v.name]: errors[key, v] for v in own}})
            squares[key] += [
                np.square(np.nan_to_num(got, posinf=0, neginf=0) - right).sum()
                if got.shape == right.shape
                else norm
                for got, right, norm in zip(noisy, clean, norms, strict=True)
            ]
    return {key: float((square / norms).max(initial=0)) for key, square in squares.items()}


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
