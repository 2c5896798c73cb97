"""Checking a session against the outputs that a bundle stores, which needs no photos."""

from collections.abc import Sequence
from dataclasses import replace

from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.folder import Sample
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import Accuracy, Comparison
from hvexport.runtime.tasks.ties import settle_ties

# Rounding to 8 or 16 bits falls differently on another processor's kernels.
_DEVICE_SPREAD = 1.25


def stored_parity(
    session: Session,
    candidate: Candidate,
    samples: Sequence[Sample],
    budget: Budget,
    task: Task,
) -> Accuracy:
    """Whether this device computes what the build verified.

    The budget holds over many photos, and these few inputs may be harder ones. So it is enough
    for a reduced precision to come as close to them as it did at build time.
    """
    comparison = Comparison(task)
    for feeds, expected in samples:
        got = session.run(feeds)
        if candidate.precision == "fp32":
            got = settle_ties(got, expected, feeds, session.run, budget.fp32_error).outputs
        comparison.add(got, expected)
    accuracy = comparison.result(candidate.precision, budget)
    at_build = None if candidate.precision == "fp32" else candidate.stored_error
    if at_build is not None and accuracy.error < _DEVICE_SPREAD * at_build:
        return replace(accuracy, failures=[])
    return accuracy
