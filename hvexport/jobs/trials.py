"""The inputs on which an export is verified: never the traced ones, and of every kind of size."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from hvexport.capture.program import Condition
from hvexport.capture.source import Source
from hvexport.capture.trace import TRACING_SEED, Capture, Size, own_size, run_source
from hvexport.graph.edit import Array
from hvexport.runtime.errors import InputError

BATCHES = (1, 2, 5)
_BATCHES_SEARCHED = range(1, 257)
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_EDGES = 8


@dataclass(frozen=True)
class Trial:
    feeds: dict[str, Array]
    expected: dict[str, Array]
    sizes: dict[str, int]  # batch, height and width, as far as they are dynamic

    def __str__(self) -> str:
        return ", ".join("x".join(map(str, array.shape)) for array in self.feeds.values())


def reference(source: Source, captured: Capture, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The source's outputs, with the batch axis kept where `squeeze()` would take it."""
    if not captured.keeps_batch or len(next(iter(feeds.values()))) != 1:
        return run_source(source, dict(feeds))
    two, three = (
        run_source(source, {name: np.repeat(array, copies, 0) for name, array in feeds.items()})
        for copies in (2, 3)
    )
    for name, array in two.items():
        sizes = zip(array.shape, three[name].shape, strict=True)
        two[name] = array[tuple(slice(n if n == other else n // 2) for n, other in sizes)]
    return two


def size_step(source: Source) -> Size:
    """The least amount by which the source lets its height and its width grow."""
    height, width = own_size(source)
    for step in (*((n, n) for n in _STEPS if n < min(height, width)), (height, width)):
        try:
            run_source(source, source.sample(0, size=(height + step[0], width + step[1])))
        except InputError as error:
            refusal = error
        else:
            return step
    raise InputError(f"the size cannot be dynamic, since the model takes no other: {refusal}")


def unremarkable_size(source: Source, step: Size) -> Size:
    """A size that no window is likely to divide, so that a trace takes the branches that pad."""
    sides = zip(own_size(source), step, (37, 75), strict=True)
    height, width = (side + -(-more // unit) * unit for side, unit, more in sides)
    return height, width


def make_trials(source: Source, captured: Capture, step: Size | None) -> list[Trial]:
    """`step` is from `size_step`, where the size is dynamic."""
    dynamic = source.options.batch == "dynamic"
    usual = {"batch": BATCHES[0]} if dynamic else {}
    if step is not None:
        usual["height"], usual["width"] = own_size(source)
    plans = [usual]
    if dynamic:
        plans += [{**usual, "batch": batch} for batch in BATCHES[1:]]
        plans += _edges(captured.conditions, usual, "batch", _BATCHES_SEARCHED)
    required = len(plans)
    if step is not None:
        plans += _other_sizes(captured.conditions, usual, step)

    trials: list[Trial] = []
    for number, sizes in enumerate(plans):
        if any(sizes == trial.sizes for trial in trials):
            continue
        size = None if step is None else (sizes["height"], sizes["width"])
        feeds = source.sample(TRACING_SEED + 1 + number, batch=sizes.get("batch"), size=size)
        try:
            expected = reference(source, captured, feeds)
        except InputError:
            if number < required:
                raise
            continue  # a size that the model itself refuses
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in expected.values()):
            raise InputError("the model's own output holds NaN: check its weights and input size")
        trials.append(Trial(feeds, expected, sizes))
    return trials


def _other_sizes(
    conditions: list[Condition], usual: dict[str, int], step: Size
) -> list[dict[str, int]]:
    height, width = usual["height"], usual["width"]
    moves = ((1, 1), (1, 2), (3, 0), (0, 5), (-1, -1), (-(height // step[0] // 2), 1))
    plans = [
        {**usual, "height": height + i * step[0], "width": width + j * step[1]} for i, j in moves
    ]
    for name, unit in zip(("height", "width"), step, strict=True):
        side = usual[name]
        sides = sorted(range(side % unit or unit, 4 * side + 1, unit), key=lambda n: abs(n - side))
        plans += _edges(conditions, usual, name, sides)
    return [plan for plan in plans if min(plan.values()) > 0]


def _edges(
    conditions: list[Condition], usual: dict[str, int], name: str, sizes: Iterable[int]
) -> list[dict[str, int]]:
    """For each `if` on this size in the model's code, a size at which it goes the other way."""
    plans = [{**usual, name: size} for size in sizes]
    found: list[dict[str, int]] = []
    for condition in conditions:
        if condition.in_python and name in condition.axes and all(map(condition.holds, found)):
            found += [plan for plan in plans if not condition.holds(plan)][:1]
    return found[:_MOST_EDGES]
