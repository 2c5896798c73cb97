"""Whether each candidate, as saved, holds the accuracy budget, and where it fails if not."""

from collections.abc import Callable, Mapping

from hvexport.jobs.frames import as_frames
from hvexport.jobs.locate import first_divergence
from hvexport.jobs.variants import Workshop
from hvexport.runtime.bundle import Sample
from hvexport.runtime.judging import compare
from hvexport.runtime.manifest import Candidate
from hvexport.runtime.metrics import judge
from hvexport.runtime.parity import stored_parity
from hvexport.runtime.progress import log
from hvexport.runtime.sessions import Session, SessionError
from hvexport.runtime.tensors import Feeds
from hvexport.targets import TARGETS

_STORED_SEED = 100
# An approximation's error on synthetic inputs varies, but not by this much with their size.
_SPREAD_OVER_SIZES = 4


class Judge:
    """Runs candidates on inputs that they have never seen."""

    def __init__(self, workshop: Workshop) -> None:
        self.workshop, self.options = workshop, workshop.options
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
        classes = real and self.source.classes is not None
        log.info("judging %d candidates on %d inputs", len(runs), len(evidence.judging))
        found = compare(
            self.reference, runs, evidence.judging, evidence.batch, evidence.labels, classes
        )
        for key, candidate in live.items():
            accuracy = found[key].verdict(candidate.precision, self.options.budget)
            if self.source.trained and not real and candidate.precision != "fp32":
                # Synthetic images say nothing of a trained model's accuracy, but do show a NaN.
                candidate.checked = "unchecked"
                if accuracy.error < float("inf"):
                    continue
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
