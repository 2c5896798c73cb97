"""Running several models against one reference over a set of samples."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hvexport.runtime.dataset import Samples
from hvexport.runtime.metrics import Comparison
from hvexport.runtime.progress import track
from hvexport.runtime.sessions import Array
from hvexport.runtime.tensors import Feeds

Run = Callable[[Feeds], Feeds]

# Each runtime takes this many samples in a row: a switch costs time while threads wind down.
_CHUNK = 32


def compare(
    reference: Run,
    runs: Mapping[str, Run],
    samples: Samples,
    batch: int,
    labels: Array | None,
    classes: bool,
) -> dict[str, Comparison]:
    comparisons = {key: Comparison(classes) for key in runs}
    step = batch * max(_CHUNK // batch, 1)
    for start in track(range(0, len(samples), step), f"judging, {step} samples at a time"):
        batches = list(samples[start : start + step].batches(batch))
        expected = _outputs(reference, batches, batch)
        truth = None if labels is None else labels[start : start + step]
        for key, run in runs.items():
            comparisons[key].add(_outputs(run, batches, batch), expected, truth)
    return comparisons


def _outputs(run: Run, batches: Sequence[tuple[Feeds, int]], batch: int) -> Feeds:
    """Joined along the first axis, without the rows that only filled up the last batch."""
    parts: dict[str, list[Array]] = {}
    for feeds, real in batches:
        for name, value in run(feeds).items():
            kept = value[:real] if value.shape[:1] == (batch,) else value.ravel()
            parts.setdefault(name, []).append(kept)
    return {name: np.concatenate(values) for name, values in parts.items()}
