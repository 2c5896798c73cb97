"""How much of the accuracy budget a variant uses, as measured on the calibration set."""

import math
from collections.abc import Sequence

from hvexport.build.variants import Lowering, Variant
from hvexport.export.parity import check_session
from hvexport.quantize.statistics import KEPT_OUTPUTS
from hvexport.runtime.backends.session import Session
from hvexport.runtime.tasks.comparison import Comparison
from hvexport.runtime.tensor_spec import Feeds

_IMAGES_TO_COMPARE = 12
# Large images are compared on fewer, since each holds more values and takes longer.
_BYTES_TO_COMPARE, _BYTES_TO_SEARCH = 1 << 25, 1 << 28


class AccuracyEstimator:
    def __init__(self, lowering: Lowering) -> None:
        self._portable, self._datasets = lowering.portable, lowering.datasets
        self._budget, self._task = lowering.options.budget, lowering.portable.source.task
        self._calibrated = lowering.calibration.outputs if lowering.calibration else []
        self._known: list[tuple[Feeds, Feeds]] = []

    def penalty(self, variant: Variant, session: Session) -> float:
        """A factor on the variant's latency, so that a less accurate one must be faster to win.

        It uses the error only: on so few images, the task's metric is mostly noise.
        """
        if variant.precision == "fp32":
            parity = check_session(
                variant.target.name, session, self._portable.trials, self._budget
            )
            return math.inf if parity.failure else 1.0
        examples = self._examples(_IMAGES_TO_COMPARE, _BYTES_TO_COMPARE)
        used, _ = self._error_used(variant, session, examples)
        return 1 + min(used, 1e3) ** 2

    def budget_used(self, variant: Variant, session: Session) -> float:
        """The largest fraction that it uses of the error limit, or of any of the task's limits."""
        examples = self._examples(KEPT_OUTPUTS, _BYTES_TO_SEARCH)
        used, outputs = self._error_used(variant, session, examples)
        is_real = self._portable.source.trained and self._datasets.calibration_is_real
        if not is_real or used == math.inf:
            return used
        expected = [own for _, own in examples]
        return max(used, self._task.estimate_budget_used(outputs, expected, self._budget))

    def _error_used(
        self, variant: Variant, session: Session, examples: Sequence[tuple[Feeds, Feeds]]
    ) -> tuple[float, list[Feeds]]:
        comparison = Comparison(self._task, exact=False)
        outputs = [session.run(feeds) for feeds, _ in examples]
        for got, (_, expected) in zip(outputs, examples, strict=True):
            comparison.add(got, expected)
        return comparison.budget_used(variant.precision, self._budget), outputs

    def _examples(self, images: int, most_bytes: int) -> list[tuple[Feeds, Feeds]]:
        """Calibration inputs with their FP32 outputs, which calibration may have kept."""
        known, batch, size = self._known, self._datasets.batch, 0
        count = -(-images // batch)
        unread = self._datasets.batches(count * batch, start=len(known) * batch)
        for number in range(count):
            if number == len(known):
                if (feeds := next(unread, None)) is None:
                    break
                kept = self._calibrated[number : number + 1]
                known.append((feeds, kept[0] if kept else self._portable.reference(feeds)))
            size += sum(array.nbytes for arrays in known[number] for array in arrays.values())
            if size > most_bytes:
                return known[: number + 1]
        return known[:count]
