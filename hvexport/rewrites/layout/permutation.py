"""Decomposes any permutation of axes into a few low-rank transposes."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple


class Step(NamedTuple):
    """Reshape to `sizes`, then transpose by `perm`."""

    sizes: tuple[int, ...]
    perm: tuple[int, ...]

    @property
    def run(self) -> int:
        """How many elements stay contiguous. Longer runs make a transpose cheaper."""
        return self.sizes[-1] if self.perm[-1] == len(self.perm) - 1 else 1

    def inverse(self) -> Step:
        return Step(
            tuple(self.sizes[axis] for axis in self.perm),
            tuple(self.perm.index(axis) for axis in range(len(self.perm))),
        )


def merged(sizes: Sequence[int], perm: Sequence[int]) -> Step:
    """The same transpose, with axes that stay adjacent merged into one."""
    groups: list[list[int]] = []
    for axis in perm:
        if groups and groups[-1][-1] == axis - 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    source = sorted(groups)
    return Step(
        tuple(prod(sizes[axis] for axis in group) for group in source),
        tuple(source.index(group) for group in groups),
    )


def steps(sizes: Sequence[int], perm: Sequence[int], max_rank: int) -> list[Step]:
    """Transposes of at most `max_rank` (4 or more) that together apply `perm`."""
    whole = merged(sizes, perm)
    forwards = _outermost_first(whole, max_rank)
    backwards = [step.inverse() for step in reversed(_outermost_first(whole.inverse(), max_rank))]
    return min(forwards, backwards, key=lambda plan: (len(plan), -prod(s.run for s in plan)))


def _outermost_first(whole: Step, max_rank: int) -> list[Step]:
    sizes, perm = whole
    if len(perm) <= max_rank:
        return [whole] if len(perm) > 1 else []
    # Moving one axis forwards is a transpose of rank 4 at most, and leaves a smaller problem.
    slot = next(index for index, axis in enumerate(perm) if axis != index)
    first_perm = [axis for axis in range(len(perm)) if axis != perm[slot]]
    first_perm.insert(slot, perm[slot])
    rest = merged([sizes[axis] for axis in first_perm], [first_perm.index(axis) for axis in perm])
    return [merged(sizes, first_perm), *_outermost_first(rest, max_rank)]
