"""Which sites run in INT8 on a target, and which activations as cheaper curves.

The error that each adds is weighed against the time that it saves.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from hvexport.quantize.activations import Approximation
from hvexport.quantize.calibration import Calibration
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.points import QuantizationPoint, total_macs

MIN_SHARE = 0.85
"""Only the budget, never a mere preference for accuracy, takes more multiply-adds out of INT8."""

_AIM = 1 / 6
_PRICE_BELOW_AIM, _PRICE_ABOVE_AIM = 0.5, 5.0


def _price_of_error(strain: float) -> float:
    """The share of the latency that it is worth to be rid of an error of `strain` budgets.

    Up to a sixth of the budget, accuracy is bought only when it is nearly free. Beyond that,
    answers start to change, and it is worth ten times as much.
    """
    above = max(strain**2 - _AIM**2, 0)
    return _PRICE_BELOW_AIM * (strain**2 - above) + _PRICE_ABOVE_AIM * above


@dataclass(frozen=True)
class CostModel:
    """What a target's integer kernels take, and what they gain."""

    saving: Callable[[QuantizationPoint, Encoding], float]
    """Nanoseconds saved against float. An estimate, so that a placement can be reproduced."""
    activation_costs: Mapping[str, float] = field(default_factory=dict)
    """Nanoseconds an element, for both activations and for each curve that may stand in."""
    signed: bool = False
    quantizes_conv_outputs: bool = False
    depthwise: bool = True
    may_saturate: bool = True


@dataclass(frozen=True)
class Option:
    choice: Encoding | Approximation | None  # None is exact
    saving: float
    error: float  # squared and relative, at the model's output


@dataclass(frozen=True)
class PrecisionAssignment:
    encodings: dict[str, Encoding]
    approximations: dict[str, Approximation]
    errors: dict[str, float]
    """The relative error that each site adds in INT8, or would add."""
    share: float


def precision_assignments(
    calibration: Calibration, cost_model: CostModel, max_error: float, depthwise: bool = True
) -> Iterator[PrecisionAssignment]:
    """The placement to start from, then ever safer ones, each with half the squared error."""
    options = {
        key: _options(calibration, key, cost_model)
        for key, point in calibration.points.items()
        if (cost_model.depthwise and depthwise) or not point.is_depthwise
    }
    total = max(total_macs(calibration.model.graph), 1)
    sizes = {key: calibration.points[key].macs / total for key in options}
    for key in calibration.approximations:
        if len(own := _approximation_options(calibration, key, cost_model)) > 1:
            options[key] = own
    chosen = {key: max(own[1:], key=lambda o: (o.saving, -o.error)) for key, own in options.items()}

    def squared_error() -> float:
        return sum(option.error for option in chosen.values())

    def assignment() -> PrecisionAssignment:
        encodings = {k: o.choice for k, o in chosen.items() if isinstance(o.choice, Encoding)}
        approximations = {
            k: o.choice for k, o in chosen.items() if isinstance(o.choice, Approximation)
        }
        errors = {
            key: (chosen[key] if key in encodings else min(options[key][1:], key=_error)).error
            ** 0.5
            for key in sizes
        }
        return PrecisionAssignment(
            encodings, approximations, errors, sum(sizes[key] for key in encodings)
        )

    def best_step(min_share: float) -> tuple[float, str, Option] | None:
        """The change that removes error for the least time, with that price."""
        spare = sum(size for key, size in sizes.items() if chosen[key].choice) - min_share
        steps = (
            ((now.saving - option.saving) / (now.error - option.error), key, option)
            for key, now in chosen.items()
            for option in options[key]
            if option.error < now.error
            and (option.choice or key not in sizes or sizes[key] <= spare)
        )
        return min(steps, key=lambda step: step[0], default=None)

    at_stake = sum(abs(option.saving) for option in chosen.values())
    while step := best_step(MIN_SHARE):
        _, key, option = step
        now = squared_error()
        before, after = (
            _price_of_error(max(squared, 0) ** 0.5 / max(max_error, 1e-6))
            for squared in (now, now - chosen[key].error + option.error)
        )
        if chosen[key].saving - option.saving > at_stake * (before - after):
            break
        chosen[key] = option
    while (current := assignment()).encodings:
        yield current
        goal = squared_error() / 2
        while squared_error() > goal and (step := best_step(-1)):
            chosen[step[1]] = step[2]
        if assignment() == current:
            return


def _error(option: Option) -> float:
    return option.error


def _approximation_options(
    calibration: Calibration, key: str, cost_model: CostModel
) -> list[Option]:
    activation, costs = calibration.activations[key], cost_model.activation_costs
    return [
        Option(None, 0.0, 0.0),
        *(
            Option(own, (costs[activation.kind] - costs[own.formula]) * activation.size, own.error)
            for own in calibration.approximations[key]
            if own.formula in costs
        ),
    ]


def _options(calibration: Calibration, key: str, cost_model: CostModel) -> list[Option]:
    point, summary = calibration.points[key], calibration.summaries[key]
    extra = summary.output.noise if summary.output and cost_model.quantizes_conv_outputs else 0.0
    return [
        Option(None, 0.0, 0.0),
        *(
            Option(
                e, cost_model.saving(point, e), calibration.sensitivities[key] * (e.noise + extra)
            )
            for e in (summary.signed if cost_model.signed else summary.unsigned)
        ),
    ]
