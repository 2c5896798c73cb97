"""How a build differs from its baseline, in everything but latency."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

from hvexport.build.recipe import Recipe, Tolerances
from hvexport.export.fingerprint import Fingerprint
from hvexport.regression.baseline import Baseline, CandidateMetrics, Graph, installed_versions
from hvexport.regression.results import Difference
from hvexport.runtime.bundle.manifest import KernelCounts
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tensor_spec import Array
from hvexport.targets.registry import TARGETS

Outputs = Mapping[str, Sequence[Array]]

_ANOTHER_INPUT = 1e-3
_LAYERS_SHOWN = 8
_SHARE_ROUNDING = 0.002


def differences(
    old: Baseline, new: Baseline, outputs: Outputs, recipe: Recipe
) -> Iterator[Difference]:
    yield from _interface(old, new)
    yield from _labels(old, new)
    yield from _values(old, new, outputs, recipe)
    if old.weights_hash != new.weights_hash:
        hashes = f"{old.weights_hash[:12]} -> {new.weights_hash[:12]}"
        yield Difference("weights", f"the weights' hash changed: {hashes}", fails=False)
    yield from _growth("model.onnx", old.portable, new.portable, recipe.tolerances)
    same_kernels = old.machine.instruction_sets == new.machine.instruction_sets
    # A version 1 baseline measured the error of every output as if it held class scores.
    same_measure = old.labels is not None or not new.channel_values
    for key in old.candidates | new.candidates:
        before, after = old.candidates.get(key), new.candidates.get(key)
        if before is None or after is None:
            fault = "is not in the baseline" if before is None else "is no longer built"
            excuse = _excuse(key, before is None, old, same_kernels, recipe)
            yield Difference("candidates", f"{key} {fault}{excuse}", fails=not excuse)
        elif after.rejected is not None:
            yield Difference("parity", f"{key}: {after.rejected}", fails=before.rejected is None)
        elif before.graph is None or after.graph is None:
            yield Difference("parity", f"{key} now meets the budget", fails=False)
        else:
            yield from _growth(key, before.graph, after.graph, recipe.tolerances)
            yield from kernel_changes(
                key, before.kernel_counts, after.kernel_counts, recipe.tolerances
            )
            yield from _fallbacks(key, before, after)
            # A CPU without a 16-bit type computes in FP32, and so with less error.
            if (
                same_measure
                and before.checked == after.checked
                and (same_kernels or key.endswith("/int8"))
            ):
                yield from _error(key, before, after, recipe)


def _excuse(key: str, is_new: bool, old: Baseline, same_kernels: bool, recipe: Recipe) -> str:
    """Why it is no regression that only one of the two builds has this candidate, if it is none."""
    name, _, precision = key.partition("/")
    if (target := TARGETS.get(name)) is None:
        return ""
    asked = precision in recipe.options.get("precision", ())
    if precision in target.cpu_dependent and not same_kernels and not asked:
        return ", as this CPU has other instructions"
    if not target.is_optional or name in recipe.options.get("targets", ()):
        return ""
    if is_new and not any(own.startswith(f"{name}/") for own in old.candidates):
        return ": run --update to check it too"
    try:
        target.require_machine()
    except InputError as error:
        return f", as {error}"
    return ""


def changed_versions(old: Baseline) -> dict[str, tuple[str, str]]:
    before, after = old.machine.versions, installed_versions()
    pairs = {name: (before.get(name, "none"), after.get(name, "none")) for name in before | after}
    return {name: pair for name, pair in sorted(pairs.items()) if pair[0] != pair[1]}


def _interface(old: Baseline, new: Baseline) -> Iterator[Difference]:
    sides = (("input", old.inputs, new.inputs), ("output", old.outputs, new.outputs))
    for side, before, after in sides:
        for name in before | after:
            if (was := before.get(name, "absent")) != (now := after.get(name, "absent")):
                yield Difference("interface", f"the {side} {name!r} was {was}, and is now {now}")
        if before.keys() == after.keys() and list(before) != list(after):
            orders = f"{', '.join(before)} -> {', '.join(after)}"
            yield Difference("interface", f"the {side}s changed order: {orders}")
    if old.task not in (None, new.task):
        yield Difference("interface", f"the task was {old.task}, and is now {new.task}")
    if old.preprocessing != new.preprocessing:
        change = f"was {old.preprocessing}, and is now {new.preprocessing}"
        yield Difference("interface", f"the preprocessing {change}")


def _labels(old: Baseline, new: Baseline) -> Iterator[Difference]:
    if old.labels is None or new.labels is None:
        if new.labels:
            text = "the baseline holds no class names to compare with: run --update"
            yield Difference("interface", text, fails=False)
    elif old.labels != new.labels:
        how = "were reordered" if sorted(old.labels) == sorted(new.labels) else "changed"
        pairs = enumerate(zip_longest(old.labels, new.labels))
        index, (was, now) = next(item for item in pairs if item[1][0] != item[1][1])
        text = f"the class names {how}: class {index} was {was!r}, and is now {now!r}"
        yield Difference("interface", text)


def _values(old: Baseline, new: Baseline, outputs: Outputs, recipe: Recipe) -> Iterator[Difference]:
    if old.inputs != new.inputs:
        return
    if old.probe.distance(new.probe) > _ANOTHER_INPUT:
        yield Difference("outputs", "the seeded input changed, so they cannot be compared")
        return
    limit = recipe.tolerances.output_drift
    limit = 2 * _budget(recipe).fp32_error if limit is None else limit
    weights = "are the same" if old.weights_hash == new.weights_hash else "changed too"
    for name in (name for name in outputs if old.outputs.get(name) == new.outputs[name]):
        if name in old.channel_values:
            moved = old.channel_values[name].error(outputs[name])
        elif name in old.values and old.values[name].bins:
            moved = old.values[name].distance(Fingerprint.of(outputs[name][0]))
        elif any(output.size for output in outputs[name][: 1 if name in old.values else None]):
            moved = math.inf
        else:
            text = f"{name} is empty for the seeded inputs, so its values were not compared"
            yield Difference("outputs", text, fails=False)
            continue
        if not moved <= limit:
            text = f"{name} moved by {moved:.2g} relative to the baseline, over {limit:g}"
            yield Difference("outputs", f"{text}; the weights {weights}")


def _growth(key: str, old: Graph, new: Graph, tolerances: Tolerances) -> Iterator[Difference]:
    for cause, unit, before, after, allowed in (
        ("nodes", "nodes", old.nodes, new.nodes, tolerances.node_growth),
        ("transposes", "transposes", old.transposes, new.transposes, tolerances.node_growth),
        ("rank", "axes at most", old.rank, new.rank, 0),
        ("size", "bytes", old.size_bytes, new.size_bytes, tolerances.size_growth),
    ):
        if abs(after - before) > before * allowed:
            text = f"{key}: {before:,} -> {after:,} {unit} ({after - before:+,})"
            yield Difference(cause, text, fails=after > before)


def kernel_changes(
    key: str, old: KernelCounts | None, new: KernelCounts | None, tolerances: Tolerances
) -> Iterator[Difference]:
    if old is None or new is None:
        if new is not None:
            text = f"{key} has {new}, and the baseline has no count to compare with: run --update"
            yield Difference("kernels", text, fails=False)
        elif old is not None:
            text = f"{key}: the number of kernels is unknown here, so it was not checked"
            yield Difference("kernels", text, fails=False)
        return
    growth = new.kernels - old.kernels
    unfused = (new.attentions - new.fused_attentions) - (old.attentions - old.fused_attentions)
    allowed = old.kernels * tolerances.node_growth
    if abs(growth) > allowed or unfused:
        yield Difference("kernels", f"{key}: {old} -> {new}", fails=growth > allowed or unfused > 0)


def _fallbacks(key: str, old: CandidateMetrics, new: CandidateMetrics) -> Iterator[Difference]:
    fallen = list(Counter(new.float_layers) - Counter(old.float_layers))
    before, after = old.int8_share or 0, new.int8_share or 0
    # The share also catches a layer that the quantizer no longer recognises at all.
    if fallen or after < before - _SHARE_ROUNDING:
        names = ", ".join(fallen[:_LAYERS_SHOWN]) or "some layers"
        more = f" and {len(fallen) - _LAYERS_SHOWN} more" * (len(fallen) > _LAYERS_SHOWN)
        share = f"{before:.1%} -> {after:.1%} of MACs in INT8"
        yield Difference("int8", f"{key}: {names}{more} fell back to float; {share}")


def _error(
    key: str, old: CandidateMetrics, new: CandidateMetrics, recipe: Recipe
) -> Iterator[Difference]:
    if old.error is None or new.error is None:
        return
    limit = max(old.error * (1 + recipe.tolerances.error_growth), _budget(recipe).fp32_error)
    if new.error > limit:
        change = f"{old.error:g} -> {new.error:g}, over {limit:.3g}"
        yield Difference("outputs", f"{key} moved away from the source model: error {change}")


def _budget(recipe: Recipe) -> Budget:
    budget: Budget = recipe.options.get("budget", Budget())
    return budget
