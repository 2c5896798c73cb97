"""The batch sizes and image sizes at which a dynamic export is verified."""

import math
from collections.abc import Callable, Iterator, Sequence

from hvexport.capture.program import Condition
from hvexport.capture.trace import own_size, run_source
from hvexport.options.parsers import MAX_SIDE
from hvexport.runtime.bench.flags import MAX_BATCH
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources.sampling import Size
from hvexport.sources.source import Source

Sizes = dict[str, int]
"""Those of batch, height and width that are dynamic."""

BATCHES = (1, 2, 5)
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128)
_ENLARGEMENTS = ((2, 2), (3, 3), (1, 3), (2.7, 1.3))
# Global attention's memory grows with the square of the area, so large sizes are enlarged less.
_MOST_PIXELS = 1 << 21
_MOST_PIXELS_FOR_A_BRANCH, _LARGEST_BATCH_FOR_A_BRANCH = 1 << 22, 256
_LARGE_PIXELS = 512 * 512
_NEAR = 5  # in steps
_SIZES_TRIED = 4  # for one condition, as the model itself may refuse a size


def size_step(source: Source) -> Size:
    """The smallest step by which the source model's input height and width can grow."""
    height, width = own_size(source)
    for step in (*((n, n) for n in _STEPS if n < min(height, width)), (height, width)):
        # Rounding lets some models take one odd size by chance, so several must work.
        sizes = [(height + n * step[0], width + n * step[1]) for n in (1, 2, 3)]
        try:
            for size in sizes if step != (height, width) else sizes[:1]:
                run_source(source, source.sample(0, size=size))
            run_source(source, source.sample(0, size=unaligned_size(source, step)))
        except InputError as error:
            refusal = error
        else:
            return step
    raise InputError(f"the size cannot be dynamic, since the model takes no other: {refusal}")


def unaligned_size(source: Source, step: Size) -> Size:
    """A size that no window is likely to divide, so that a trace takes the branches that pad."""
    sides = zip(own_size(source), step, (37, 75), strict=True)
    height, width = (side + -(-more // unit) * unit for side, unit, more in sides)
    return height, width


def other_sizes(usual: Sizes, step: Size, preprocessing: Preprocessing | None) -> list[Sizes]:
    """Sizes near the usual one, smaller ones, and up to three times as large in either shape.

    Where the preprocessing limits the longer side, the large sizes are its largest instead.
    """
    height, width = usual["height"], usual["width"]
    offsets = [(1, 1), (1, 2), (3, 0), (0, _NEAR), (-1, -1), (-(height // step[0] // 2), 1)]
    longest = preprocessing.max_side if preprocessing and preprocessing.size_varies else None
    if longest:
        offsets += [((longest - height) // step[0], 0), (0, (longest - width) // step[1])]
    for taller, wider in () if longest else _ENLARGEMENTS:
        excess = max(math.sqrt(taller * wider * height * width / _MOST_PIXELS), 1)
        more = (max(factor / excess - 1, 0.25 * (factor > 1)) for factor in (taller, wider))
        offsets.append(
            (math.ceil(next(more) * height / step[0]), math.ceil(next(more) * width / step[1]))
        )
    plans = [
        usual | {"height": height + i * step[0], "width": width + j * step[1]} for i, j in offsets
    ]
    return [plan for plan in plans if min(plan.values()) > 0]


def cheaper_size(sizes: Sizes, usual: Sizes, step: Size) -> Sizes:
    """A size near a large usual one is there to try the rounding, which half of it does as well."""
    axes = dict(zip(("height", "width"), step, strict=True))
    is_near = all(abs(sizes[axis] - usual[axis]) <= _NEAR * unit for axis, unit in axes.items())
    cuts = cuts_to_halve((usual["height"], usual["width"]), step) if is_near else (0, 0)
    return sizes | {axis: sizes[axis] - cut for axis, cut in zip(axes, cuts, strict=True)}


def cuts_to_halve(size: Sequence[int], step: Size) -> Size:
    """The rows and columns to cut from a large size, so that every stride rounds as before."""
    if math.prod(size) <= _LARGE_PIXELS:
        return 0, 0
    units = (math.lcm(unit, _STEPS[-1]) for unit in step)
    rows, columns = (side // 2 // unit * unit for side, unit in zip(size, units, strict=True))
    return rows, columns


def cross_conditions(
    conditions: Sequence[Condition],
    verified: list[Sizes],
    step: Size | None,
    add_trial: Callable[[Sizes], bool],
) -> list[str]:
    """Makes sure that each condition that the trace assumed is true in a trial, and false in one.

    `add_trial` extends `verified`, unless the model refuses that size. Returns a note for each
    branch of the model's code that only an input too large to try would take.
    """
    usual, notes = verified[0], []
    for condition in sorted(conditions, key=lambda condition: not condition.in_python):
        if not condition.axes <= usual.keys():
            continue
        for side in (False, True):
            if any(condition.holds(usual | sizes) == side for sizes in verified):
                continue
            plans = (p for p in _nearby_sizes(condition, usual, step) if condition.holds(p) == side)
            for _, plan in zip(range(_SIZES_TRIED), plans, strict=False):
                if not _is_affordable(plan, usual):
                    size = ", ".join(f"{axis} {plan[axis]}" for axis in sorted(condition.axes))
                    notes.append(f"not verified: {condition.where} takes another branch at {size}")
                    break
                if add_trial(plan):
                    break
    return notes


def _nearby_sizes(condition: Condition, usual: Sizes, step: Size | None) -> Iterator[Sizes]:
    """Sizes that differ from `usual` along the condition's axes, the nearest first."""
    if "batch" in condition.axes and condition.in_python:
        yield from (usual | {"batch": batch} for batch in range(1, MAX_BATCH + 1))
    if step is None or condition.axes == {"batch"}:
        return
    height, width = usual["height"], usual["width"]
    # Conditions inside operators concern broadcasting and strides, so a narrow search is enough.
    low, high = (1, MAX_SIDE) if condition.in_python else (min(height, width) // 8, 0)
    high = high or min(4 * max(height, width), math.isqrt(_MOST_PIXELS))
    if height != width:
        yield from (
            usual | {"height": a, "width": b} for a in (height, width) for b in (height, width)
        )
    for distance in range(1, max(high, height, width) // min(step) + 1):
        for sign in (1, -1):
            sides = (height + sign * distance * step[0], width + sign * distance * step[1])
            for size in ((sides[0], width), (height, sides[1]), sides):
                if max(low, 1) <= min(size) and max(size) <= max(high, height, width):
                    yield usual | {"height": size[0], "width": size[1]}


def _is_affordable(plan: Sizes, usual: Sizes) -> bool:
    pixels, own = (sizes.get("height", 1) * sizes.get("width", 1) for sizes in (plan, usual))
    small = pixels <= max(_MOST_PIXELS_FOR_A_BRANCH, 2 * own)
    return small and plan.get("batch", 1) <= _LARGEST_BATCH_FOR_A_BRANCH
