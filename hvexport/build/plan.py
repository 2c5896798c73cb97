"""Which precisions a build tries on each target."""

from dataclasses import dataclass, field

import onnx_ir as ir

from hvexport.build.datasets import Datasets
from hvexport.options.build import BuildOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.budget import PRECISIONS
from hvexport.sources.source import Source
from hvexport.targets.base import Target
from hvexport.targets.registry import PLUGINS, TARGETS


@dataclass(frozen=True)
class Plan:
    precisions: dict[Target, list[str]]
    notes: list[str] = field(default_factory=list)

    @property
    def floats(self) -> list[Request]:
        return [request for request in self._requests() if request.precision != "int8"]

    @property
    def int8(self) -> list[Request]:
        return [request for request in self._requests() if request.precision == "int8"]

    def order(self, target: str) -> int:
        return [own.name for own in self.precisions].index(target)

    def _requests(self) -> list[Request]:
        return [
            Request(target, precision, is_only=len(listed) == 1)
            for precision in PRECISIONS
            for target, listed in self.precisions.items()
            if precision in listed
        ]


@dataclass(frozen=True)
class Request:
    target: Target
    precision: str
    is_only: bool
    """Whether this is the only precision built for the target."""


def plan_candidates(source: Source, datasets: Datasets, options: BuildOptions) -> Plan:
    """FP32 is always among a target's precisions."""
    named, plan = options.named_precisions, Plan({})
    can_quantize = datasets.calibration_is_real or datasets.table is not None or not source.trained
    can_validate = datasets.validation_is_real or not source.trained
    if "int8" in named and not can_quantize:
        raise InputError("INT8 for trained weights needs images: give --calibration FOLDER")
    defaults = [name for name, target in TARGETS.items() if target.is_default]
    targets = [TARGETS[name] for name in options.targets or defaults]
    for target in targets + _plugins(targets, options):
        try:
            target.require_machine()
        except InputError as error:
            plan.notes.append(_leave_out(target, str(error), options))
            continue
        listed = [precision for precision in named if precision in target.precisions]
        if named and not listed:
            lack = f"{target.name}{target.suffix} has no {', '.join(named)}"
            if options.asks_for(target.name + target.suffix):
                raise InputError(f"{lack}: it takes {', '.join(target.precisions)}")
            plan.notes.append(f"{lack}: left out")
            continue
        if not named:
            offered = target.auto_precisions()
            listed = [p for p in offered if (can_quantize if p == "int8" else can_validate)]
        plan.precisions[target] = [p for p in PRECISIONS if p == "fp32" or p in listed]
    if not named and not can_quantize:
        plan.notes.append("for INT8, which is often much faster, give --calibration FOLDER")
    return plan


def covered_targets(plan: Plan, model: ir.Model, options: BuildOptions) -> Plan:
    """Leaves out each target that cannot compile the graph."""
    covered = Plan({}, list(plan.notes))
    for target, precisions in plan.precisions.items():
        if (gap := target.not_covered(model)) is None:
            covered.precisions[target] = precisions
        else:
            reason = f"{target.name}{target.suffix} does not cover {gap}"
            covered.notes.append(_leave_out(target, reason, options))
    return covered


def is_required(target: Target, options: BuildOptions) -> bool:
    return not target.is_optional or options.asks_for(target.name + target.suffix)


def _plugins(targets: list[Target], options: BuildOptions) -> list[Target]:
    found = [PLUGINS[target.name] for target in targets if target.name in PLUGINS]
    if options.plugins and not found:
        raise InputError(f"--plugins is for {' and '.join(PLUGINS)}: add one of them with --target")
    return found if options.plugins else []


def _leave_out(target: Target, reason: str, options: BuildOptions) -> str:
    """Returns a note, or raises if the build cannot go on without the target."""
    if is_required(target, options):
        raise InputError(f"{reason}. Choose another --target")
    return f"{reason}, so it was left out"
