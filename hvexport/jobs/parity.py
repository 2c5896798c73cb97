"""Whether a graph, as saved, gives the reference's outputs on a real runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvexport.jobs.trials import Trial
from hvexport.runtime.metrics import Budget, judge
from hvexport.runtime.sessions import SessionError, open_session

CPU_TARGETS = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class Parity:
    """The worst error on one target, and the first trial that failed, if one did."""

    target: str
    error: float
    failure: str | None = None
    trial: Trial | None = None


def check(target: str, model: Path | bytes, trials: Sequence[Trial], budget: Budget) -> Parity:
    worst, trial = 0.0, trials[0]
    try:
        session = open_session(target, model)
        for trial in trials:
            verdict = judge(session.run(trial.feeds), trial.expected, "fp32", budget, classes=False)
            worst = max(worst, verdict.error)
            if verdict.failures:
                return Parity(target, worst, f"output {verdict.failures[0]}", trial)
    except SessionError as error:
        return Parity(target, math.inf, str(error), trial)
    return Parity(target, worst)
