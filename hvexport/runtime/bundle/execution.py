"""How a candidate really ran, since a runtime falls back to float or to the CPU without a word."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.tensor_spec import Array

# Lowering adds and merges a few products, so the share differs a little even on the build machine.
_NOTABLE_LOSS_OF_SHARE = 0.1


@dataclass
class Execution:
    int8_share: float | None = None
    """Of an INT8 candidate's MACs. It is the build's figure if the runtime does not report one."""
    is_fallback: bool = False
    """Whether it ran without its precision, or partly without the device."""
    accuracy_checked: bool = True
    """Whether the build validated it with the same float precision."""
    notes: list[str] = field(default_factory=list)


def how_it_ran(candidate: Candidate, session: Session, feeds: Mapping[str, Array]) -> Execution:
    """Call it after the session's first run."""
    floats, device = session.facts.get("float_precision"), session.facts["device"]
    as_validated = floats == "fp32" or candidate.facts.get("float_precision") in (floats, None)
    found = Execution(accuracy_checked=candidate.checked != "unchecked" and as_validated)
    if candidate.precision == "int8":
        measured = session.int8_share(feeds)
        share = found.int8_share = candidate.int8_share if measured is None else measured
        if share < candidate.int8_share - _NOTABLE_LOSS_OF_SHARE:
            found.is_fallback = not share
            found.notes.append(
                f"{candidate.key} ran {share:.0%} of its MACs in INT8, not "
                f"{candidate.int8_share:.0%}: the {device} ran the other layers in float"
            )
    elif floats not in (None, candidate.precision):
        found.is_fallback = floats == "fp32"
        found.notes.append(
            f"{candidate.key} ran in {floats}: this {device} has no {candidate.precision} kernels"
        )
    if session.cpu_fallback:
        found.is_fallback = True
        found.notes.append(f"{candidate.key}: {session.cpu_fallback.description}")
    return found
