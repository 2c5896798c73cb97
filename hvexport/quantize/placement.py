"""Which sites run in INT8 on a target, and how: error added is weighed against time saved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hvexport.quantize.calibration import Calibration
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.sites import Site, total_multiply_adds

MIN_SHARE = 0.85
"""Only the budget, never a mere preference for accuracy, takes more multiply-adds out of INT8."""

_AIM = 1 / 6
_PRICE_BELOW_AIM, _PRICE_ABOVE_AIM = 0.5, 5.0


def price_of_error(strain: float) -> float:
    """The share of the latency that it is worth to be rid of an error of `strain` budgets.

    Up to a sixth of the budget, accuracy is bought only when it is nearly free. Beyond that,
    answers start to change, and it is worth ten times as much.
    """
    above = max(strain**2 - _AIM**2, 0)
    return _PRICE_BELOW_AIM * (strain**2 - above) + _PRICE_ABOVE_AIM * above


@dataclass(frozen=True)
class Rules:
    """What a target's integer kernels take, and what they gain."""

    saving: Callable[[Site, Encoding], float]
    """Nanoseconds saved against float. An estimate, so that a placement can be reproduced."""
    signed: bool = False
    quantizes_conv_outputs: bool = False
    depthwise: bool = True
    may_saturate: bool = True


@dataclass(frozen=True)
class Option:
    encoding: Encoding | None  # None is float
    saving: float
    error: float  # squared and relative, at the model's output


@dataclass(frozen=True)
class Placement:
    encodings: dict[str, Encoding]
    errors: dict[str, float]
    """The relative error that each site adds in INT8, or would add."""
    share: float

    @property
    def error(self) -> float:
        return float(sum(self.errors[key] ** 2 for key in self.encodings) ** 0.5)


def placements(
    calibration: Calibration, rules: Rules, max_error: float, depthwise: bool = True
) -> Iterator[Placement]:
    """The placement to start from, then ever safer ones, each with half the squared error."""
    options = {
        key: _options(calibration, key, rules)
        for key, site in calibration.sites.items()
        if (rules.depthwise and depthwise) or not site.is_depthwise
    }
    chosen = {key: max(own[1:], key=lambda o: (o.saving, -o.error)) for key, own in options.items()}
    total = max(total_multiply_adds(calibration.model.graph), 1)
    sizes = {key: calibration.sites[key].multiply_adds / total for key in options}

    def placement() -> Placement:
        encodings = {key: o.encoding for key, o in chosen.items() if o.encoding is not None}
        errors = {
            key: (chosen[key].error if key in encodings else min(o.error for o in own[1:])) ** 0.5
            for key, own in options.items()
        }
        return Placement(encodings, errors, sum(sizes[key] for key in encodings))

    def best_step(min_share: float) -> tuple[float, str, Option] | None:
        """The change that removes error for the least time, with that price."""
        spare = sum(sizes[key] for key, o in chosen.items() if o.encoding) - min_share
        steps = (
            ((now.saving - option.saving) / (now.error - option.error), key, option)
            for key, now in chosen.items()
            for option in options[key]
            if option.error < now.error and (option.encoding or sizes[key] <= spare)
        )
        return min(steps, key=lambda step: step[0], default=None)

    at_stake = sum(abs(option.saving) for option in chosen.values())
    while step := best_step(MIN_SHARE):
        _, key, option = step
        now = sum(own.error for own in chosen.values())
        before, after = (
            price_of_error(max(squared, 0) ** 0.5 / max(max_error, 1e-6))
            for squared in (now, now - chosen[key].error + option.error)
        )
        if chosen[key].saving - option.saving > at_stake * (before - after):
            break
        chosen[key] = option
    while (current := placement()).encodings:
        yield current
        goal = current.error**2 / 2
        while sum(option.error for option in chosen.values()) > goal and (step := best_step(-1)):
            chosen[step[1]] = step[2]
        if placement() == current:
            return


def _options(calibration: Calibration, key: str, rules: Rules) -> list[Option]:
    site, summary = calibration.sites[key], calibration.summaries[key]
    extra = summary.output.noise if summary.output and rules.quantizes_conv_outputs else 0.0
    return [
        Option(None, 0.0, 0.0),
        *(
            Option(e, rules.saving(site, e), calibration.gains[key] * (e.noise + extra))
            for e in (summary.signed if rules.signed else summary.unsigned)
        ),
    ]
