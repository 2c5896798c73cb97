"""Running several models against one reference over a set of samples."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from hvexport.runtime.progress import track
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.comparison import Comparison
from hvexport.runtime.tasks.ground_truth import LabelledSamples
from hvexport.runtime.tasks.meter import Truths
from hvexport.runtime.tasks.ties import resolve_ties
from hvexport.runtime.tensor_spec import Feeds, Run

# Each runtime runs this many samples in a row, since switching is slow while the previous runtime's
# threads are still spinning.
_CHUNK = 32
_CHUNK_BYTES = 1 << 28


class ValidationSet(LabelledSamples, Protocol):
    def __len__(self) -> int: ...

    def batches(self, size: int) -> Iterator[tuple[Feeds, int]]:
        """Batches of exactly `size` samples, each with the number of them that are not padding."""


def compare(
    reference: Run,
    runs: Mapping[str, Run],
    samples: ValidationSet,
    batch: int,
    task: Task,
    *,
    exact: Mapping[str, float],
    with_metrics: bool,
    labels: Truths | None = None,
) -> dict[str, Comparison]:
    """Compares each of `runs` with `reference` over `samples`.

    `exact` maps each FP32 run to its tolerance. In those runs, near ties do not count as errors.
    """
    comparisons = {key: Comparison(task, with_metrics, key in exact) for key in runs}
    chunk: list[tuple[Feeds, Feeds, int, Truths | None]] = []
    done, size = 0, 0
    for feeds, real in track(samples.batches(batch), "validating", -(-len(samples) // batch)):
        truth = None if labels is None else labels[done : done + real]
        chunk.append((feeds, reference(feeds), real, truth))
        size += sum(array.nbytes for arrays in chunk[-1][:2] for array in arrays.values())
        done += real
        if len(chunk) * batch < _CHUNK and size < _CHUNK_BYTES and done < len(samples):
            continue
        for key, run in runs.items():
            for inputs, expected, count, truth in chunk:
                got = run(inputs)
                if key in exact:
                    got = task.reorder(got, expected)
                    got = resolve_ties(got, expected, inputs, reference, exact[key]).outputs
                pair = (_real_rows(outputs, count, batch) for outputs in (got, expected))
                comparisons[key].add(next(pair), next(pair), truth, count)
        chunk, size = [], 0
    return comparisons


def _real_rows(outputs: Feeds, real: int, batch: int) -> Feeds:
    """Without the rows that pad the last batch."""
    if real == batch:
        return outputs
    return {name: x[:real] if x.shape[:1] == (batch,) else x for name, x in outputs.items()}
