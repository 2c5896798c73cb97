"""From a chosen variant to files in the bundle, and to a session on those files."""

from pathlib import Path

from hvexport.graph.drafts import Draft
from hvexport.jobs.frames import accept_frames
from hvexport.jobs.variants import Variant, Workshop
from hvexport.quantize.simulation import simulate
from hvexport.runtime.cuda import gpu_problem
from hvexport.runtime.manifest import Candidate
from hvexport.runtime.memory import release_memory
from hvexport.runtime.progress import log
from hvexport.runtime.records import to_json
from hvexport.runtime.sessions import Session, SessionError, open_session
from hvexport.runtime.staging import Staging
from hvexport.runtime.tensorrt_build import TensorRtUnavailable, build_engine


def save_candidate(name: str, variant: Variant, workshop: Workshop, staging: Staging) -> Candidate:
    """A refusal by the runtime is a result: the candidate is then rejected."""
    target, draft, options = variant.target, variant.draft, workshop.options
    if options.uint8_input and (preprocessing := workshop.portable.source.preprocessing):
        model = draft.load()
        accept_frames(model, preprocessing)
        draft = Draft(model, staging.scratch)
        del model
    candidate = Candidate(name, target.name, variant.precision, settings=variant.settings)
    candidate.int8_share, candidate.layers = variant.int8_share, variant.layers
    candidate.tuning = variant.tuning
    if variant.stand_ins:
        workshop.notes.append(
            f"{candidate.key}: cheaper curves stand in for {variant.stand_ins} GELUs or SiLUs"
        )
    try:
        files = target.save(draft, variant.precision, staging.path(candidate.key))
        release_memory()
        if target.name == "tensorrt":
            candidate.settings = to_json(options.engine)
            files += _engine(candidate, files[0], workshop)
            if len(files) == 1 or gpu_problem():
                candidate.checked = "simulated"
        candidate.files = [file.relative_to(staging.folder).as_posix() for file in files]
    except SessionError as error:
        candidate.rejected = str(error)
    return candidate


def open_candidates(
    candidates: list[Candidate], staging: Staging, threads: int | None, timed: bool
) -> dict[str, Session]:
    """A session for each that was saved, by its key. One that does not open is rejected."""
    sessions = {}
    for candidate in candidates:
        release_memory()
        try:
            if files := [staging.folder / name for name in candidate.files]:
                sessions[candidate.key] = _open(candidate, files, threads, timed)
        except SessionError as error:
            candidate.rejected = str(error)
    return sessions


def _open(candidate: Candidate, files: list[Path], threads: int | None, timed: bool) -> Session:
    if candidate.checked == "simulated":
        return simulate(files[0], threads)
    file = files[-1] if candidate.target == "tensorrt" else files[0]
    session = open_session(
        candidate.target, file, threads=threads, settings=candidate.settings, timed=timed
    )
    candidate.facts = session.facts
    return session


def _engine(candidate: Candidate, model: Path, workshop: Workshop) -> list[Path]:
    options = workshop.options
    cache = Path(options.timing_cache) if options.timing_cache else None
    try:
        log.info("building the engine for %s", candidate.key)
        engine = build_engine(model, options.engine, cache)
    except TensorRtUnavailable as error:
        workshop.notes.append(f"no engine was built, so the device will build it: {error}")
        return []
    model.with_suffix(".engine").write_bytes(engine)
    return [model.with_suffix(".engine")]
