"""From a chosen variant to files in the bundle, and a verdict on those files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hvexport.jobs.frames import accept_frames, as_frames
from hvexport.jobs.locate import first_divergence
from hvexport.jobs.variants import Variant, Workshop
from hvexport.quantize.simulation import simulate
from hvexport.runtime.bundle import Sample
from hvexport.runtime.cuda import gpu_problem
from hvexport.runtime.judging import compare
from hvexport.runtime.manifest import Candidate
from hvexport.runtime.metrics import judge
from hvexport.runtime.parity import stored_parity
from hvexport.runtime.progress import log
from hvexport.runtime.records import to_json
from hvexport.runtime.sessions import Session, SessionError, open_session
from hvexport.runtime.staging import Staging
from hvexport.runtime.tensorrt_build import TensorRtUnavailable, build_engine
from hvexport.runtime.tensors import Feeds

_STORED_SEED = 100
# An approximation's error on synthetic inputs varies, but not by this much with their size.
_SPREAD_OVER_SIZES = 4


@dataclass
class Entry:
    candidate: Candidate
    variant: Variant
    session: Session | None = None


class Judge:
    """Saves variants, and runs them from the saved files on inputs that they have never seen."""

    def __init__(self, workshop: Workshop, staging: Staging) -> None:
        self.workshop, self.staging, self.options = workshop, staging, workshop.options
        self.portable, self.source = workshop.portable, workshop.portable.source
        inputs = [self.source.sample(_STORED_SEED, batch=workshop.evidence.batch)]
        inputs += [trial.feeds for trial in self.portable.trials]
        # Synthetic, because a bundle gets passed around and users' photos may be private.
        self.stored: list[Sample] = [(self.as_given(x), self.reference(x)) for x in inputs]

    def as_given(self, feeds: Feeds) -> Feeds:
        """Float inputs, as the bundle's models take them."""
        return self._both(feeds)[0]

    def reference(self, feeds: Feeds) -> Feeds:
        return self.portable.reference(self._both(feeds)[1])

    def _both(self, feeds: Feeds) -> tuple[Feeds, Feeds]:
        if self.options.uint8_input and self.source.preprocessing:
            return as_frames(feeds, self.source.preprocessing)
        return feeds, feeds

    def enter(self, name: str, variant: Variant) -> Entry:
        target, model = variant.target, variant.model
        if self.options.uint8_input and self.source.preprocessing:
            model = model.clone()
            accept_frames(model, self.source.preprocessing)
        candidate = Candidate(name, target.name, variant.precision, settings=variant.settings)
        candidate.int8_share, candidate.layers = variant.int8_share, variant.layers
        candidate.tuning = variant.tuning
        entry = Entry(candidate, variant)
        try:
            files = target.save(model, variant.precision, self.staging.path(candidate.key))
            entry.session = self._open(candidate, files)
            candidate.files = [file.relative_to(self.staging.folder).as_posix() for file in files]
            candidate.rejected = self._fault_on_stored(candidate, entry.session)
        except SessionError as error:
            candidate.rejected = str(error)
        return entry

    def give_verdicts(self, entries: list[Entry]) -> None:
        evidence = self.workshop.evidence
        live = {e.candidate.key: e for e in entries if e.session and not e.candidate.rejected}
        runs = {key: self._run(e.session) for key, e in live.items() if e.session}
        real = evidence.photos_to_judge and self.source.trained
        classes = real and self.source.classes is not None
        log.info("judging %d candidates on %d inputs", len(runs), len(evidence.judging))
        found = compare(
            self.reference, runs, evidence.judging, evidence.batch, evidence.labels, classes
        )
        for key, entry in live.items():
            candidate = entry.candidate
            accuracy = found[key].verdict(candidate.precision, self.options.budget)
            if self.source.trained and not real and candidate.precision != "fp32":
                # Synthetic images say nothing of a trained model's accuracy, but do show a NaN.
                candidate.checked = "unchecked"
                if accuracy.error < float("inf"):
                    continue
            candidate.accuracy = accuracy
            if not accuracy.passed:
                candidate.rejected = "; ".join(accuracy.failures)

    def cause(self, entry: Entry) -> str:
        """The stage and the module at fault in a rejected candidate, as far as they can be told."""
        candidate, variant = entry.candidate, entry.variant
        if candidate.accuracy is None:
            return "stage back end"
        ranked = [record for record in candidate.layers if record.precision == "int8"]
        if ranked:
            worst = max(ranked, key=lambda record: record.error or 0)
            return f"stage precision, where {worst.module} adds the most error"
        if candidate.target == "tensorrt":
            return "stage precision"
        limit = self.options.budget.max_error(candidate.precision)
        exact = self.workshop.variant(variant.target, "fp32", variant.form)
        feeds = next(self.workshop.evidence.batches(1))
        place = exact and first_divergence(
            exact.model, variant.model, feeds, limit, candidate.target, candidate.settings
        )
        stage = "back end" if candidate.precision == "fp32" else "precision"
        return f"stage {stage}" + (f", where the first to diverge is {place}" if place else "")

    def _run(self, session: Session) -> Callable[[Feeds], Feeds]:
        return lambda feeds: session.run(self.as_given(feeds))

    def _open(self, candidate: Candidate, files: list[Path]) -> Session:
        threads = self.options.threads
        if candidate.target == "tensorrt":
            candidate.settings = to_json(self.options.engine)
            self._add_engine(candidate, files)
            if len(files) == 1 or gpu_problem():
                candidate.checked = "simulated"
                return simulate(files[0].read_bytes(), threads)
        file = files[-1] if candidate.target == "tensorrt" else files[0]
        session = open_session(candidate.target, file, threads=threads, settings=candidate.settings)
        candidate.facts = session.facts
        return session

    def _add_engine(self, candidate: Candidate, files: list[Path]) -> None:
        cache = self.options.timing_cache
        try:
            log.info("building the engine for %s", candidate.key)
            engine = build_engine(files[0], self.options.engine, Path(cache) if cache else None)
        except TensorRtUnavailable as error:
            self.workshop.notes.append(f"no engine was built, so the device will build it: {error}")
            return
        files.append(files[0].with_suffix(".engine"))
        files[-1].write_bytes(engine)

    def _fault_on_stored(self, candidate: Candidate, session: Session) -> str | None:
        """The stored inputs have every batch and image size that the export was verified at."""
        budget, precision = self.options.budget, candidate.precision
        found = [
            judge(session.run(feeds), expected, precision, budget, classes=False)
            for feeds, expected in self.stored
        ]
        if precision == "fp32":
            return next((accuracy.failures[0] for accuracy in found if accuracy.failures), None)
        candidate.stored_error = stored_parity(session, candidate, self.stored, budget).error
        shapes = [", ".join(str(x.shape) for x in feeds.values()) for feeds, _ in self.stored]
        checked = list(zip(found, shapes, strict=True))
        usual = max(accuracy.error for accuracy, shape in checked if shape == shapes[0])
        for accuracy, shape in checked:
            if accuracy.failures and accuracy.error > _SPREAD_OVER_SIZES * usual:
                return f"at input {shape}, {accuracy.failures[0]}"
        return None
