"""Cheap approximations of GELU and SiLU, fitted to the inputs that each activation really sees.

An approximation is a chain of operators that each read only the previous value, so a runtime can
fuse them all into the kernel that produces the input. The first Mul and Add cost nothing, because
they fold into that kernel's weights.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import optimize, special

from hvexport.runtime.records import significant
from hvexport.runtime.tensor_spec import Array

Step = tuple[str, float | None]

FORMULAS: dict[str, tuple[Step, ...]] = {
    "silu": (("Mul", 1.72), ("Add", -0.02), ("SiLU", None), ("Mul", 0.585)),
    # HardSwish is a parabola between two lines. The LeakyRelu before it stretches the left tail.
    "hinge": (
        *(("Mul", 1.96), ("Add", 2.31), ("LeakyRelu", 0.26), ("Add", -2.32), ("HardSwish", None)),
        *(("Mul", 0.504), ("Add", 0.008)),
    ),
    "hinges": (
        *(("Mul", 2.11), ("Add", 2.3), ("LeakyRelu", 0.33), ("Add", -2.2), ("HardSwish", None)),
        *(("Add", -3.05), ("LeakyRelu", 0.9), ("Mul", 0.488), ("Add", 1.33)),
    ),
}
"""Each formula's operators, with general-purpose GELU coefficients from which a fit starts."""

_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Gelu": lambda x, _=None: x * special.ndtr(x),
    "HardSwish": lambda x, _=None: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, slope: np.where(x > 0, x, slope * x),
    "Mul": np.multiply,
    "SiLU": lambda x, _=None: x * special.expit(x),
}
_STRETCH = {"Gelu": 1.0, "SiLU": 1.7}  # SiLU(x) is close to 1.7 * GELU(x / 1.7)
_BINS, _REACH, _MAX_SAMPLES = 512, 8.0, 1 << 13
_INPUTS = np.sinh((np.arange(_BINS) + 0.5) * 2 * _REACH / _BINS - _REACH)
# This share of a fit's weight is spread evenly, to cover inputs that only other images produce.
_UNSEEN_SHARE = 0.004
_ALWAYS_COVERED = 4.0


def count_inputs(array: Array) -> Array:
    """A histogram for `fit`, finest near zero, where the activations bend."""
    values = array.ravel()
    if len(values) > _MAX_SAMPLES:
        values = values[np.random.default_rng(0).integers(len(values), size=_MAX_SAMPLES)]
    places = (np.arcsinh(np.nan_to_num(values)) + _REACH) * (_BINS / 2 / _REACH)
    return np.bincount(places.clip(0, _BINS - 1).astype(np.intp), minlength=_BINS).astype(float)


def steps(formula: str, coefficients: Sequence[float]) -> Iterator[Step]:
    remaining = iter(coefficients)
    return ((op, None if default is None else next(remaining)) for op, default in FORMULAS[formula])


def evaluate(formula: str, coefficients: Sequence[float], values: Array) -> Array:
    for op, coefficient in steps(formula, coefficients):
        values = _FUNCTIONS[op](values, coefficient)
    return values


def lower_bounds(formula: str) -> list[float]:
    """Scales stay positive, so that they commute with quantizers."""
    return [
        -np.inf if op == "Add" else 1e-3 for op, default in FORMULAS[formula] if default is not None
    ]


def fit(formula: str, activation: str, counts: Array) -> tuple[float, ...]:
    """The coefficients with the least squared error against `activation` on the input histogram."""
    seen = _INPUTS[counts > 0]
    covered = (min(seen[0], -_ALWAYS_COVERED) <= _INPUTS) & (
        max(seen[-1], _ALWAYS_COVERED) >= _INPUTS
    )
    weights = np.sqrt(counts[covered] / counts.sum() + _UNSEEN_SHARE / covered.sum())
    inputs, stretch = _INPUTS[covered], _STRETCH[activation]
    wanted = _FUNCTIONS[activation](inputs)
    ops, default = zip(*(step for step in FORMULAS[formula] if step[1] is not None), strict=True)
    start = np.array(default)
    start[0] /= stretch
    start[len(ops) - 1 - ops[::-1].index("Mul") :] *= stretch
    found = optimize.least_squares(
        lambda coefficients: (evaluate(formula, coefficients, inputs) - wanted) * weights,
        start,
        bounds=(lower_bounds(formula), np.inf),
        x_scale="jac",
        ftol=1e-4,
        max_nfev=60,
    )
    return tuple(map(significant, found.x))
