"""A measured metric beside its limit."""

import math
from typing import NamedTuple


class Limit(NamedTuple):
    summary: str
    """The metric and its limit, as results show them."""
    used: float
    """The fraction of the allowed loss that was used."""
    failure: str | None


def at_least(
    what: str, value: float, least: float, style: str = ".1%", *, excused: bool = False
) -> Limit:
    """For a metric that is 1 when nothing changed. An `excused` change does not count."""
    shown, bound = format(value, style), format(least, style)
    failure = None if value >= least or excused else f"{what} is {shown}, under {bound}"
    used = 0.0 if excused else share_used(1 - value, 1 - least)
    return Limit(f"{what} {shown} (at least {bound})", used, failure)


def loss_within(what: str, loss: float, most: float, *, excused: bool = False) -> Limit:
    """For the fall of a metric from the reference's, which is shown in percentage points."""
    failure = f"{what} falls {100 * loss:.2f} points, over {100 * most:g}"
    points = round(100 * loss, 1) + 0.0  # adding zero turns -0.0 into 0.0
    summary = f"{what} loss {points} points (at most {100 * most:g})"
    return Limit(summary, share_used(loss, most), None if loss <= most or excused else failure)


def samples_for(limit: float) -> int:
    """The fewest samples among which one changed prediction is within `limit`."""
    return math.ceil(round(1 / limit, 6))


def share_used(loss: float, allowed: float) -> float:
    return math.inf if math.isnan(loss) else loss / max(allowed, 1e-12)
