"""The synthetic inputs on which candidates are checked, and those that a bundle keeps.

They are never the user's images, because bundles get shared and the images may be private.
"""

from hvexport.export.frames import InputFormat
from hvexport.export.portable import Portable
from hvexport.export.trials import NOISE, REAL, Trial, Trials
from hvexport.runtime.bundle.folder import Sample
from hvexport.sources.source import Source

STORED_NOISE = 4
_SEED, _STORED_BYTES = 100, 32 << 20


def build_trials(portable: Portable, input_format: InputFormat) -> Trials:
    """Seeded noise, and then every synthetic input that the export was verified on."""
    source, trials = portable.source, portable.trials
    noise = (source.sample(_SEED + n, batch=source.batch) for n in range(_noise_count(source)))
    seeded = [Trial(feeds, trials.reference(feeds)) for feeds in noise]
    synthetic = (trial for trial in trials.held if trial.kind != REAL)
    return input_format.trials(trials.only(*seeded, *synthetic))


def stored_samples(source: Source, trials: Trials) -> list[Sample]:
    """Only noise is stored, since a reduced precision's error on it is stable across releases."""
    stored: list[Sample] = []
    size = 0
    for trial in (trial for trial in trials.held if trial.kind == NOISE):
        own = sum(array.nbytes for array in (*trial.feeds.values(), *trial.expected.values()))
        if len(stored) < _noise_count(source) or size + own <= _STORED_BYTES:
            stored.append((trial.feeds, trial.expected))
            size += own
    return stored


def _noise_count(source: Source) -> int:
    """Outputs other than class scores need several samples to give each channel's deviation."""
    return 1 if set(source.outputs) <= set(source.task.scores) else STORED_NOISE
