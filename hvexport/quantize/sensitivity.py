"""How much of each site's quantization noise reaches the model's outputs."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from hvexport.graph.edit import Emitter, redirect
from hvexport.graph.evaluate import Feeds, evaluator
from hvexport.quantize.plan import RoundedSite, equalised, planned_sites
from hvexport.runtime.progress import track


def output_errors(
    model: ir.Model, plan: Mapping[str, RoundedSite], batches: Sequence[Feeds]
) -> dict[str, float]:
    """For each site, the squared relative error of the worst output when it alone is quantized.

    One run gives every layer's own error. Then one run a site adds that error to the float model.
    """
    local, probed = model.clone(), model.clone()
    differences, inlets = _local_errors(local, plan), _inlets(probed, plan)
    outputs = [value for value in probed.graph.outputs if value.dtype == ir.DataType.FLOAT]
    find, run = evaluator(local, differences), evaluator(probed, outputs)
    silent = {name: np.zeros((), np.float32) for names in inlets.values() for name in names}
    squares = {key: np.zeros(len(outputs)) for key in inlets}
    norms = np.full(len(outputs), 1e-30)
    for feeds in track(batches, "ranking layers"):
        errors = dict(zip(silent, find(feeds), strict=True))
        clean = [np.nan_to_num(array, posinf=0, neginf=0) for array in run({**feeds, **silent})]
        norms += [np.square(array).sum() for array in clean]
        for key, names in inlets.items():
            noisy = run({**feeds, **silent, **{name: errors[name] for name in names}})
            squares[key] += [
                np.square(np.nan_to_num(got, posinf=0, neginf=0) - right).sum()
                if got.shape == right.shape
                else norm
                for got, right, norm in zip(noisy, clean, norms, strict=True)
            ]
    return {key: float((square / norms).max(initial=0)) for key, square in squares.items()}


def _local_errors(model: ir.Model, plan: Mapping[str, RoundedSite]) -> list[ir.Value]:
    differences = []
    for site in planned_sites(model, plan):
        emit, rounded = Emitter(model.graph[-1]), plan[site.key]
        levels = rounded.range.levels
        whole = emit("QuantizeLinear", equalised(emit, site, rounded)[0], *levels)
        source = emit("DequantizeLinear", whole, *levels)
        for layer in site.layers:
            own = rounded.layers[layer.key]
            differences.append(
                emit("Sub", layer.copy(emit, source, own.weight, own.bias), layer.output)
            )
    model.graph.sort()
    return differences


def _inlets(model: ir.Model, plan: Mapping[str, RoundedSite]) -> dict[str, list[str]]:
    """Adds a new graph input to each layer's output, and names them by site."""
    inlets: dict[str, list[str]] = {}
    for site in planned_sites(model, plan):
        for layer in site.layers:
            output, inlet = layer.output, ir.val(f"noise of {layer.key}", ir.DataType.FLOAT)
            add = Emitter(layer.node).node("Add", [None, inlet])
            redirect(output, add.outputs[0])
            add.replace_input_with(0, output)
            model.graph.inputs.append(inlet)
            inlets.setdefault(site.key, []).append(inlet.name or "")
    model.graph.sort()
    return inlets
