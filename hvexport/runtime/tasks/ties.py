"""Distinguishing near ties from export errors.

Argmax, top-k, a threshold or NMS turns a rounding error into a different result wherever two values
nearly tie. That is not an export error. A difference counts as a near tie if the reference's own
output jumps at the same position when its input is perturbed by about a rounding error.

Likewise, a nearly constant channel cannot be required to match more closely than the reference
matches itself when the last bit of its input changes.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from hvexport.runtime.tasks.output_error import OutputError, relative_error
from hvexport.runtime.tensor_spec import Array, Feeds, Run

_NOISE_LEVELS = (1e-5, 1e-5, *[1e-4] * 60)  # each is tried with both signs
_RUNS_WITHOUT_A_TIE = 8
_ROUNDINGS = 4
_JUMP_FACTOR = 100  # a continuous output changes by less than this many times the input noise


@dataclass
class Resolved:
    outputs: Feeds
    """The outputs, with the reference's values wherever there was a near tie."""
    tied: dict[str, float] = field(default_factory=dict)
    """For each output that had near ties, their share of its values."""


def resolve_ties(
    got: Feeds,
    expected: Feeds,
    feeds: Feeds,
    reference: Run,
    tolerance: float,
    keep_zeros: bool = False,
) -> Resolved:
    """Replaces values of `got` with the expected ones where a near tie explains the difference.

    `expected` is the output of `reference` for `feeds`. `reference` is run again only if an output
    differs by more than rounding. With `keep_zeros`, exact zeros in the input are not perturbed, so
    any output that depends on them must match.
    """
    settled = _without_jumps(got, expected, feeds, reference, keep_zeros)
    perturbed = None
    for name in (name for name in expected if name in got and expected[name].dtype.kind == "f"):
        own, wanted = settled.outputs[name], expected[name]
        if tolerance / 100 < relative_error(own, wanted) <= tolerance < _error(own, wanted):
            perturbed = perturbed or reference(
                {name: _perturb_last_bit(x) for name, x in feeds.items()}
            )
            if _error(own, wanted) < _ROUNDINGS * _error(perturbed[name], wanted) < math.inf:
                settled.outputs = settled.outputs | {name: wanted}
    return settled


def _error(got: Array, expected: Array) -> float:
    error = OutputError()
    error.add(got, expected)
    return error.value("fp32")


def _perturb_last_bit(x: Array) -> Array:
    return np.asarray(x * np.float32(1 + 2**-23), x.dtype) if x.dtype.kind == "f" else x


def _without_jumps(
    got: Feeds, expected: Feeds, feeds: Feeds, reference: Run, keep_zeros: bool
) -> Resolved:
    found = {name: _Ties(got[name], expected[name]) for name in expected if name in got}
    pending = {name: ties for name, ties in found.items() if ties.has_jumped}
    if not pending or not _is_repeatable(reference(feeds), expected):
        return Resolved(got)
    shares = []
    for level, noisy in _noisy_inputs(feeds, keep_zeros):
        perturbed = reference(noisy)
        for name, ties in pending.items():
            ties.observe(perturbed[name], level)
        shares.append(sum(ties.share for ties in pending.values()))
        patience = _RUNS_WITHOUT_A_TIE * (3 if shares[-1] else 1)
        stalled = len(shares) >= patience and shares[-patience] == shares[-1]
        if stalled or all(ties.is_explained for ties in pending.values()):
            break
    return Resolved(
        got | {name: ties.settled() for name, ties in pending.items()},
        {name: ties.share for name, ties in pending.items() if ties.share},
    )


class _Ties:
    """The values of one output at which the reference has been seen to jump."""

    def __init__(self, got: Array, expected: Array) -> None:
        self._got, self._expected = got, expected
        self._is_float = expected.dtype.kind == "f"
        self._peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        self._tied = np.zeros(expected.shape, bool)
        self._length_is_tied = False
        self._distance = self._distance_to(got)

    @property
    def has_jumped(self) -> bool:
        return self._distance is None or bool(self._jumps(self._distance, _NOISE_LEVELS[0]).any())

    @property
    def share(self) -> float:
        return 1.0 if self._length_is_tied else float(self._tied.sum() / max(self._tied.size, 1))

    @property
    def is_explained(self) -> bool:
        if self._length_is_tied or self._distance is None:
            return self._length_is_tied
        return not (self._jumps(self._distance, _NOISE_LEVELS[0]) & ~self._tied).any()

    def observe(self, perturbed: Array, level: float) -> None:
        if (movement := self._distance_to(perturbed)) is None:
            self._length_is_tied = True  # one detection more or less shifts all that follow it
        elif self._distance is not None and (jumps := self._jumps(movement, level)).any():
            differs = self._jumps(self._distance, _NOISE_LEVELS[0] / _JUMP_FACTOR)
            self._tied |= differs & (jumps | (2 * movement >= self._distance))

    def settled(self) -> Array:
        if self._length_is_tied:
            return self._expected
        if self._distance is None:
            return self._got
        return np.where(self._tied, self._expected, self._got)

    def _distance_to(self, other: Array) -> Array | None:
        if other.shape != self._expected.shape:
            return None
        if not self._is_float:
            return np.asarray(other != self._expected, np.float32)
        with np.errstate(invalid="ignore"):  # a NaN compares as no jump, and so stays an error
            return np.asarray(np.abs(other - self._expected))

    def _jumps(self, distance: Array, level: float) -> Array:
        return np.asarray(distance > _JUMP_FACTOR * level * self._peak * self._is_float)


def _is_repeatable(again: Mapping[str, Array], expected: Mapping[str, Array]) -> bool:
    """A model with dropout left on jumps everywhere, and none of that is a tie."""
    return not any(_Ties(again[name], values).has_jumped for name, values in expected.items())


def _noisy_inputs(feeds: Feeds, keep_zeros: bool) -> Iterator[tuple[float, Feeds]]:
    random = np.random.RandomState(0)
    for level in _NOISE_LEVELS:
        # Pooling averages independent noise away, so part of it is shared by a whole channel.
        noise = {
            name: random.uniform(-1, 1, x.shape) + random.uniform(-1, 1, (*x.shape[:-2], 1, 1))
            if x.ndim > 2
            else random.uniform(-1, 1, x.shape)
            for name, x in feeds.items()
        }
        for sign in (1, -1):
            yield (
                level,
                {
                    name: _perturb(x, sign * noise[name], level, keep_zeros)
                    for name, x in feeds.items()
                },
            )


def _perturb(x: Array, noise: Array, level: float, keep_zeros: bool) -> Array:
    if x.dtype.kind == "f":
        # Only an image's zeros are perturbed: those in a mask or a box's batch index are exact.
        size = np.where(x == 0, 0 if keep_zeros or x.ndim < 3 else np.std(x[np.isfinite(x)]), x)
        return np.asarray(x + level * noise * np.nan_to_num(size, posinf=0, neginf=0), x.dtype)
    if x.dtype == np.uint8 and x.ndim == 4:  # camera frames, where the smallest change is 1
        return np.asarray((x + np.rint(noise / 2) * (x >= keep_zeros)).clip(0, 255), np.uint8)
    return x
