"""Checking a session against the outputs that a bundle stores, which needs no images."""

from collections.abc import Sequence
from dataclasses import replace

from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.folder import Sample
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import Accuracy, Comparison
from hvexport.runtime.tasks.ties import resolve_ties

# Another processor's 8-bit and 16-bit kernels round differently, so the error may grow this much.
_DEVICE_SPREAD = 1.25


def stored_parity(
    session: Session,
    candidate: Candidate,
    samples: Sequence[Sample],
    budget: Budget,
    task: Task,
) -> Accuracy:
    """Whether this device computes what the build verified.

    The budget applies to a whole validation set, and these few inputs may be harder than average.
    So a reduced precision also passes if its error on them is close to that at build time.
    """
    comparison = Comparison(task, exact=candidate.precision == "fp32")
    for feeds, expected in samples:
        got = session.run(feeds)
        if candidate.precision == "fp32":
            got = task.reorder(got, expected)
            got = resolve_ties(got, expected, feeds, session.run, budget.fp32_error).outputs
        comparison.add(got, expected)
    accuracy = comparison.result(candidate.precision, budget)
    at_build = None if candidate.precision == "fp32" else candidate.stored_error
    if at_build is not None and accuracy.error < _DEVICE_SPREAD * at_build:
        return replace(accuracy, failures=[])
    return accuracy
