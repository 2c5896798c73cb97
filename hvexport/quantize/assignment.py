"""Chooses which layers run in INT8 on a target, and which activations are approximated.

The error that each choice adds is weighed against the time that it saves.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from hvexport.quantize.activations import Approximation
from hvexport.quantize.calibration import Calibration
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.points import QuantizationPoint, total_macs, uses_of_weights

MIN_SHARE = 0.85
"""The first assignment does not return a layer to float if that leaves less than this share of the
MACs in INT8. Only the fallback levels do, when the accuracy budget is missed."""

_ERROR_GOAL = 1 / 6
_PENALTY_BELOW_GOAL, _PENALTY_ABOVE_GOAL = 0.5, 5.0


def _error_penalty(budget_used: float) -> float:
    """The share of latency worth giving up to remove an error; `budget_used` is error / budget.

    The penalty is quadratic. Up to a sixth of the budget it is small, so accuracy is recovered only
    when that is nearly free. Beyond that, predictions start to change, and it grows ten times as
    fast.
    """
    above = max(budget_used**2 - _ERROR_GOAL**2, 0)
    return _PENALTY_BELOW_GOAL * (budget_used**2 - above) + _PENALTY_ABOVE_GOAL * above


@dataclass(frozen=True)
class CostModel:
    """What a target's integer kernels support, and how much time they save."""

    saving: Callable[[QuantizationPoint, Encoding], float]
    """Nanoseconds saved over float. An estimate, so that assignments are reproducible."""
    activation_costs: Mapping[str, float] = field(default_factory=dict)
    """Nanoseconds per element for each exact activation and each approximation worth using."""
    signed: bool = False
    quantizes_conv_outputs: bool = False
    depthwise: bool = True
    may_saturate: bool = True
    sums_fours: bool = False
    """Whether its kernels are faster on weights that were rounded `in_fours`."""


@dataclass(frozen=True)
class Option:
    choice: Encoding | Approximation | None  # None keeps the exact float computation
    saving: float
    error: float  # squared relative error at the model's output


@dataclass(frozen=True)
class PrecisionAssignment:
    encodings: dict[str, Encoding]
    approximations: dict[str, Approximation]
    errors: dict[str, float]
    """The relative error that each quantization point adds in INT8, or would add if quantized."""
    share: float
    in_fours: frozenset[str]
    """The points whose weights give up half a bit for a faster kernel."""


def precision_assignments(
    calibration: Calibration, cost_model: CostModel, max_error: float, depthwise: bool = True
) -> Iterator[PrecisionAssignment]:
    """Yields the initial assignment, then fallback levels that each halve the squared error."""
    # Points with the same weights are assigned together, under the first one's key.
    uses = {
        key: {use: _encoding_options(calibration, use, cost_model) for use in own}
        for key, own in uses_of_weights(calibration.points).items()
        if key == own[0]
        if (cost_model.depthwise and depthwise) or not calibration.points[key].is_depthwise
    }
    options = {key: _summed(own.values()) for key, own in uses.items()}
    total = max(total_macs(calibration.model.graph), 1)
    mac_shares = {
        key: sum(calibration.points[use].macs for use in own) / total for key, own in uses.items()
    }
    for key in calibration.approximations:
        if len(choices := _approximation_options(calibration, key, cost_model)) > 1:
            options[key] = choices
    chosen = {
        key: max(choices[1:], key=lambda o: (o.saving, -o.error))
        for key, choices in options.items()
    }

    def squared_error() -> float:
        return sum(option.error for option in chosen.values())

    def assignment() -> PrecisionAssignment:
        approximations = {
            k: o.choice for k, o in chosen.items() if isinstance(o.choice, Approximation)
        }
        shares = {key: share for key, share in mac_shares.items() if chosen[key].choice}
        encodings, errors = {}, {}
        for key, own in uses.items():
            option = chosen[key] if key in shares else min(options[key][1:], key=_error)
            for use, choices in own.items():
                same = choices[options[key].index(option)]
                errors[use] = same.error**0.5
                if key in shares and isinstance(same.choice, Encoding):
                    encodings[use] = same.choice
        totals = {key: chosen[key].error ** 0.5 for key in shares}
        fours = _least_sensitive(totals, shares, max_error) if cost_model.sums_fours else []
        in_fours = frozenset(use for key in fours for use in uses[key])
        return PrecisionAssignment(
            encodings, approximations, errors, sum(shares.values()), in_fours
        )

    def best_step(min_share: float) -> tuple[float, str, Option] | None:
        """The change that loses the least time per unit of error removed, and that ratio."""
        spare = (
            sum(mac_share for key, mac_share in mac_shares.items() if chosen[key].choice)
            - min_share
        )
        steps = (
            ((now.saving - option.saving) / (now.error - option.error), key, option)
            for key, now in chosen.items()
            for option in options[key]
            if option.error < now.error
            and (option.choice or key not in mac_shares or mac_shares[key] <= spare)
        )
        return min(steps, key=lambda step: step[0], default=None)

    total_saving = sum(abs(option.saving) for option in chosen.values())
    while step := best_step(MIN_SHARE):
        _, key, option = step
        now = squared_error()
        before, after = (
            _error_penalty(max(squared, 0) ** 0.5 / max(max_error, 1e-6))
            for squared in (now, now - chosen[key].error + option.error)
        )
        if chosen[key].saving - option.saving > total_saving * (before - after):
            break
        chosen[key] = option
    while (current := assignment()).encodings:
        yield current
        goal = squared_error() / 2
        while squared_error() > goal and (step := best_step(-1)):
            chosen[step[1]] = step[2]
        if assignment() == current:
            return


def _least_sensitive(
    errors: Mapping[str, float], shares: Mapping[str, float], max_error: float
) -> list[str]:
    """The points with the least error for their MACs, as long as their error stays negligible."""
    ranked = sorted(shares, key=lambda key: errors[key] ** 2 / max(shares[key], 1e-12))
    totals = accumulate(errors[key] ** 2 for key in ranked)
    return [
        k for k, total in zip(ranked, totals, strict=True) if total**0.5 <= _ERROR_GOAL * max_error
    ]


def _summed(uses: Iterable[list[Option]]) -> list[Option]:
    """Each use lists the same kinds of encoding, in the same order."""
    return [
        Option(same[0].choice, sum(o.saving for o in same), sum(o.error for o in same))
        for same in zip(*uses, strict=False)
    ]


def _error(option: Option) -> float:
    return option.error


def _approximation_options(
    calibration: Calibration, key: str, cost_model: CostModel
) -> list[Option]:
    activation, costs = calibration.activations[key], cost_model.activation_costs
    return [
        Option(None, 0.0, 0.0),
        *(
            Option(
                fitted,
                (costs[activation.kind] - costs[fitted.formula]) * activation.size,
                fitted.error,
            )
            for fitted in calibration.approximations[key]
            if fitted.formula in costs
        ),
    ]


def _encoding_options(calibration: Calibration, key: str, cost_model: CostModel) -> list[Option]:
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
