"""Whether each candidate, as saved, holds the accuracy budget, and where it fails if not."""

from collections.abc import Callable, Mapping

from hvexport.jobs.frames import as_frames, frame_trials
from hvexport.jobs.locate import first_divergence
from hvexport.jobs.parity import check_session
from hvexport.jobs.trials import FLAT, REAL, Trial
from hvexport.jobs.variants import Workshop
from hvexport.quantize.probe import STALE_TABLE_HINT
from hvexport.runtime.bundle import Sample
from hvexport.runtime.judging import compare
from hvexport.runtime.manifest import Candidate
from hvexport.runtime.metrics import judge, too_few_note
from hvexport.runtime.parity import stored_parity
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import Session, SessionError
from hvexport.runtime.tensors import Feeds
from hvexport.targets import TARGETS

STORED_NOISE = 4
_STORED_SEED, _STORED_BYTES = 100, 32 << 20
# An approximation's error on synthetic inputs varies, but not by this much with their size.
_SPREAD_OVER_SIZES = 4


class Judge:
    """Runs candidates on inputs that they have never seen."""

    def __init__(self, workshop: Workshop) -> None:
        self.workshop, self.options = workshop, workshop.options
        self.portable, self.source = workshop.portable, workshop.portable.source
        trials = self.portable.trials
        # A regression's channels show their deviation only from one sample to the next.
        seeds = range(1 if set(self.source.outputs) <= set(self.source.scores) else STORED_NOISE)
        noise = (self.source.sample(_STORED_SEED + n, batch=self.source.batch) for n in seeds)
        held = [Trial(feeds, trials.reference(feeds)) for feeds in noise]
        self.trials = trials.only(*held, *(trial for trial in trials.held if trial.kind != REAL))
        if self.options.uint8_input and self.source.preprocessing:
            self.trials = frame_trials(self.trials, self.source.preprocessing)
        # Synthetic, because a bundle gets passed around and users' photos may be private.
        self.stored: list[Sample] = []
        size = 0
        for trial in self.trials.held:
            own = sum(array.nbytes for array in (*trial.feeds.values(), *trial.expected.values()))
            tied = trials.sorts and trial.kind == FLAT
            if len(self.stored) < len(held) or (size + own <= _STORED_BYTES and not tied):
                self.stored.append((trial.feeds, trial.expected))
                size += own
        if empty := [
            n for n in self.source.outputs if not any(own[n].size for _, own in self.stored)
        ]:
            workshop.notes.append(
                f"{empty[0]} is empty for the stored inputs, so `bench` and `load` cannot check it "
                "on a device: run `hvexport verify --val` there"
            )

    def as_given(self, feeds: Feeds) -> Feeds:
        """Float inputs, as the bundle's models take them."""
        if self.options.uint8_input and self.source.preprocessing:
            return as_frames(feeds, self.source.preprocessing)
        return feeds

    def reference(self, feeds: Feeds) -> Feeds:
        return self.trials.reference(self.as_given(feeds))

    def give_verdicts(self, candidates: list[Candidate], sessions: Mapping[str, Session]) -> None:
        evidence, live = self.workshop.evidence, dict[str, Candidate]()
        for candidate in (item for item in candidates if item.key in sessions):
            try:
                candidate.rejected = self._fault_on_stored(candidate, sessions[candidate.key])
            except SessionError as error:
                candidate.rejected = str(error)
            if not candidate.rejected:
                live[candidate.key] = candidate
        runs = {key: self._run(sessions[key]) for key in live}
        real = evidence.photos_to_judge and self.source.trained
        budget = self.options.budget
        classes = real and self.source.classes is not None
        log.info("judging %d candidates on %d inputs", len(runs), len(evidence.judging))
        found = compare(
            self.reference,
            runs,
            evidence.judging,
            evidence.batch,
            exact={key: budget.fp32_error for key, c in live.items() if c.precision == "fp32"},
            scores=self.source.scores,
            classes=classes,
            labels=evidence.labels,
        )
        for key, candidate in live.items():
            accuracy = found[key].verdict(candidate.precision, budget)
            if self.source.trained and not real and candidate.precision != "fp32":
                # Synthetic images say little of a trained model's accuracy, but do show a ruin.
                candidate.checked = "unchecked"
                if accuracy.error < _gross_error(candidate, budget.max_error(candidate.precision)):
                    continue
                if evidence.table is not None and candidate.precision == "int8":
                    accuracy.failures.append(STALE_TABLE_HINT)
            elif candidate.precision != "fp32" and (note := too_few_note(accuracy, budget)):
                self.workshop.notes.append(note)
            candidate.accuracy = accuracy
            if not accuracy.passed:
                candidate.rejected = "; ".join(accuracy.failures)

    def cause(self, candidate: Candidate) -> str:
        """The stage and the module at fault in a rejected candidate, as far as they can be told."""
        if candidate.accuracy is None:
            return "stage back end"
        ranked = [record for record in candidate.layers if record.precision == "int8"]
        if ranked:
            worst = max(ranked, key=lambda record: record.error or 0)
            return f"stage precision, where {worst.module} adds the most error"
        if candidate.target == "tensorrt":
            return "stage precision"
        limit = self.options.budget.max_error(candidate.precision)
        target, form = TARGETS[candidate.target], dict(candidate.tuning)
        retreat = form.pop("retreat")
        exact = self.workshop.variant(target, "fp32", form)
        failing = self.workshop.variant(target, candidate.precision, form, retreat)
        assert exact is not None and failing is not None
        models = exact.draft.load(), failing.draft.load()
        feeds = next(self.workshop.evidence.batches(1))
        place = first_divergence(*models, feeds, limit, candidate.target, candidate.settings)
        stage = "back end" if candidate.precision == "fp32" else "precision"
        return f"stage {stage}" + (f", where the first to diverge is {place}" if place else "")

    def _run(self, session: Session) -> Callable[[Feeds], Feeds]:
        return lambda feeds: session.run(self.as_given(feeds))

    def _fault_on_stored(self, candidate: Candidate, session: Session) -> str | None:
        """The trials have every batch and image size that the export was verified at."""
        budget, precision, trials = self.options.budget, candidate.precision, self.trials
        if precision == "fp32":
            failure = check_session(candidate.target, session, trials, budget).failure
            return failure and failure.removeprefix("output ")
        parity = stored_parity(session, candidate, self.stored, budget, trials.scores)
        candidate.stored_error = parity.error
        checked = [
            (judge(session.run(t.feeds), t.expected, precision, budget, trials.scores), t.shapes)
            for t in trials.held
        ]
        usual = max(accuracy.error for accuracy, shapes in checked if shapes == checked[0][1])
        for accuracy, shapes in checked:
            if accuracy.failures and accuracy.error > _SPREAD_OVER_SIZES * usual:
                return f"at input {shapes}, {accuracy.failures[0]}"
        return None


def _gross_error(candidate: Candidate, limit: float) -> float:
    """Synthetic images may triple the error that calibration saw, but not much more."""
    squares = [(layer.error or 0) ** 2 for layer in candidate.layers if layer.precision == "int8"]
    expected = sum(squares) ** 0.5 if squares else limit
    return max(limit, min(6 * expected, max(3 * limit, 0.6)))
