"""Tuning and compiling each candidate into the bundle, and opening its files again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from hvexport.build.plan import Plan, Request
from hvexport.build.sessions import open_together, sessions_at_once
from hvexport.build.staging import Staging
from hvexport.build.tuning import Tuner
from hvexport.build.variants import Lowering, Variant
from hvexport.export.frames import InputFormat
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions, Tuning
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.errors import InputError
from hvexport.runtime.memory import release_memory
from hvexport.targets.base import GRAPH, UNOPTIMIZED
from hvexport.targets.registry import TARGETS


@dataclass(frozen=True)
class CandidateResults:
    candidates: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: CandidateResults) -> CandidateResults:
        return CandidateResults(self.candidates + other.candidates, self.notes + other.notes)


def make_unoptimized(
    lowering: Lowering, plan: Plan, input_format: InputFormat, staging: Staging
) -> CandidateResults:
    """Compiles the unoptimized export for each target that times it for comparison."""
    candidates = []
    for target in (target for target in plan.precisions if target.times_unoptimized):
        if (variant := lowering.variant(target, "fp32", {GRAPH: UNOPTIMIZED})) is None:
            wrong = f"the unoptimized export failed, so it was not timed: {lowering.unoptimized}"
            return CandidateResults(notes=[wrong])
        (own,) = _compile(UNOPTIMIZED, variant, lowering.options, input_format, staging).candidates
        reason = own.rejected or "it is only timed, for comparison"
        candidates.append(replace(own, role="unoptimized", rejected=reason))
    return CandidateResults(candidates)


def make_candidates(
    lowering: Lowering,
    requests: Iterable[Request],
    recorded: Tuning,
    input_format: InputFormat,
    staging: Staging,
) -> CandidateResults:
    made, tuner, options = CandidateResults(), Tuner(lowering, recorded), lowering.options
    for request in requests:
        if variant := tuner.choose(request):
            name = request.precision + request.target.suffix
            made += _compile(name, variant, options, input_format, staging)
            for name, other in tuner.for_other_cpus(variant):
                (own,) = _compile(name, other, options, input_format, staging).candidates
                made += CandidateResults([replace(own, role="alternative")])
        elif request.precision in options.named_precisions and not request.target.suffix:
            name = lowering.portable.source.name
            raise InputError(f"{name} has no layer large enough for {request.precision}")
    return made + CandidateResults(notes=tuner.notes)


def _compile(
    name: str, variant: Variant, options: BuildOptions, input_format: InputFormat, staging: Staging
) -> CandidateResults:
    """If the runtime cannot compile the model, the candidate is rejected and nothing is raised."""
    model, notes = variant.model, []
    if input_format.frames:
        model = TemporaryModel(input_format.model(model.load()), staging.scratch)
    candidate = Candidate(name, variant.target.name, variant.precision, settings=variant.settings)
    candidate.int8_share, candidate.layers = variant.int8_share, variant.layers
    candidate.tuning = variant.tuning
    if variant.approximations:
        notes.append(f"{candidate.key}: {variant.approximations} GELUs or SiLUs are approximated")
    try:
        compiled = variant.target.compile(
            model, variant.precision, staging.path(candidate.key), options
        )
    except SessionError as error:
        return CandidateResults([replace(candidate, rejected=str(error))], notes)
    release_memory()
    candidate.files = [file.relative_to(staging.folder).as_posix() for file in compiled.files]
    candidate.roles = list(compiled.files.values())
    candidate.settings = candidate.settings if compiled.settings is None else compiled.settings
    candidate.kernel_counts = compiled.kernel_counts
    candidate.checked = "run" if compiled.can_run_here else "simulated"
    return CandidateResults([candidate], notes + compiled.notes)


def open_candidates(
    candidates: Sequence[Candidate], lowering: Lowering, staging: Staging, timed: bool
) -> list[tuple[Candidate, Session | SessionError]]:
    open_one = partial(
        open_candidate, staging=staging, threads=lowering.options.threads, timed=timed
    )
    return open_together(open_one, candidates, sessions_at_once(lowering.portable))


def open_candidate(
    candidate: Candidate, staging: Staging, threads: int | None, timed: bool
) -> Session:
    release_memory()
    files = candidate.model_files(staging.folder.joinpath)
    if candidate.checked == "simulated":
        return TARGETS[candidate.target].simulate(files, threads)
    return open_session(
        candidate.target, files, threads=threads, settings=candidate.settings, timed=timed
    )
