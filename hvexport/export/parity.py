"""Whether a graph, as saved, gives the reference's outputs on a real runtime."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.export.trials import Trial, Trials
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import Comparison, compare_outputs
from hvexport.runtime.tasks.ties import resolve_ties

_MOST_TIED = 0.75


@dataclass(frozen=True)
class Parity:
    """The worst error on one target, and the first trial that failed, if one did."""

    target: str
    error: float
    failure: str | None = None
    trial: Trial | None = None
    undecided: Sequence[str] = ()
    """Outputs that could hardly be compared, because in every trial most values were near ties."""


Stop = Callable[[Parity], bool]
"""Asked after each trial, with the result so far, whether to skip the remaining trials."""


def check(
    target: str, model: Path | bytes, trials: Trials, budget: Budget, stop: Stop | None = None
) -> Parity:
    try:
        session = open_session(target, model, timed=False)
    except SessionError as error:
        return Parity(target, math.inf, str(error), trials.held[0])
    return check_session(target, session, trials, budget, stop)


def check_session(
    target: str, session: Session, trials: Trials, budget: Budget, stop: Stop | None = None
) -> Parity:
    """The trials must pass both one by one and pooled.

    Pooling matters because it may take several samples to measure a channel's deviation.
    """
    worst, trial, together = 0.0, trials.held[0], Comparison(trials.task)
    least_tied: dict[str, float] = {}
    try:
        for trial in trials:
            got = session.run(trial.feeds)
            for name, array in trial.expected.items():
                if name in got and got[name].dtype != array.dtype:
                    failure = f"output {name} is {got[name].dtype}, not {array.dtype}"
                    return Parity(target, math.inf, failure, trial)
            settled = resolve_ties(
                trials.task.reorder(got, trial.expected),
                trial.expected,
                trial.feeds,
                trials.reference,
                budget.fp32_error,
                keep_zeros=not trials.sorts,
            )
            alone = compare_outputs(settled.outputs, trial.expected, "fp32", budget, trials.task)
            worst = max(worst, alone.error)
            if alone.failures:
                return Parity(target, worst, f"output {alone.failures[0]}", trial)
            if stop and stop(so_far := Parity(target, worst)):
                return so_far
            together.add(settled.outputs, trial.expected)
            for name in (name for name, array in trial.expected.items() if array.size):
                least_tied[name] = min(least_tied.get(name, 1), settled.tied.get(name, 0))
    except SessionError as error:
        return Parity(target, math.inf, str(error), trial)
    pooled = together.result("fp32", budget)
    found = f"output {pooled.failures[0]}" if pooled.failures else None
    undecided = [name for name, share in least_tied.items() if share > _MOST_TIED]
    return Parity(target, max(worst, pooled.error), found, trials.held[0], undecided)
