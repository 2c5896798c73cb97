"""Trials: the inputs on which an export is verified, each with the reference's outputs.

They cover every kind of input and a range of sizes, and are never the inputs that were traced.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

from hvexport.capture.trace import TRACING_SEED, Capture, own_size, run_source
from hvexport.data.dataset import Samples
from hvexport.export.trial_sizes import BATCHES, Sizes, cheaper_size, cross_conditions, other_sizes
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.comparison import empty_outputs_error
from hvexport.runtime.tensor_spec import Array, Feeds, Run
from hvexport.sources.sampling import Size, flatten_image
from hvexport.sources.source import Source

NOISE, FLAT, REAL = "", "with flat regions", "of the given images"
_CONSTANT = "each output holds a single value"
_FLAT_SEED = 500
_LETTERBOXED_IMAGES = 4
_REMEMBERED_BYTES = 1 << 27


@dataclass(frozen=True)
class Trial:
    feeds: Feeds
    expected: Feeds
    sizes: Sizes = field(default_factory=dict)
    kind: str = NOISE

    @property
    def shapes(self) -> str:
        return ", ".join("x".join(map(str, array.shape)) for array in self.feeds.values())

    def __str__(self) -> str:
        return f"{self.shapes} {self.kind}".strip()


@dataclass(frozen=True)
class Trials:
    """`held` trials stay in memory. Those on the user's images may be many, so are `streamed`."""

    held: Sequence[Trial]
    reference: Run
    task: Task
    streamed: Callable[[], Iterable[Trial]] = tuple
    notes: Sequence[str] = ()
    sorts: bool = False
    """Whether the graph has a top-k or NMS, which may put equal values in any order."""
    size_step: Size | None = None
    """Where the size is dynamic, the smallest step by which it can grow."""

    def __iter__(self) -> Iterator[Trial]:
        yield from self.held
        yield from self.streamed()

    def only(self, *trials: Trial) -> Trials:
        return replace(self, held=trials, streamed=tuple)

    @property
    def shapes(self) -> list[str]:
        return list(dict.fromkeys(trial.shapes for trial in self.held))


def reference(source: Source, captured: Capture, feeds: Mapping[str, Array]) -> Feeds:
    """The source's outputs, with the batch axis kept where `squeeze()` would remove it."""
    batched = [spec.name for spec in source.inputs if spec.batched]
    if not captured.has_bare_squeeze or not batched or len(feeds[batched[0]]) != 1:
        return run_source(source, dict(feeds))
    two, three = (
        run_source(source, {**feeds, **{name: feeds[name].repeat(copies, 0) for name in batched}})
        for copies in (2, 3)
    )
    for name, array in two.items():
        sizes = zip(array.shape, three[name].shape, strict=True)
        two[name] = array[tuple(slice(n if n == other else n // 2) for n, other in sizes)]
    return two


def real_inputs(source: Source, images: Samples | None) -> Iterator[Feeds]:
    """Yields the example arguments, unless they are constant placeholders, then the images."""
    examples = source.sampler.examples
    if examples and all(examples[spec.name].shape == spec.shape for spec in source.inputs):
        first = examples[source.inputs[0].name]
        if first.size and first.min() != first.max():
            yield examples
    for feeds, _ in images.batches(source.batch) if images else ():
        yield feeds


def make_trials(
    source: Source, captured: Capture, step: Size | None, images: Samples | None, most: int | None
) -> Trials:
    """`step` is from `size_step`, where the size is dynamic. `most` limits the real inputs."""
    run, held, verified = partial(reference, source, captured), list[Trial](), list[Sizes]()

    def add_trial(sizes: Sizes, required: bool = False) -> bool:
        if sizes in verified:
            return True
        size = None if step is None else (sizes["height"], sizes["width"])
        feeds = source.sample(TRACING_SEED + 1 + len(held), batch=sizes.get("batch"), size=size)
        try:
            expected = run(feeds)
        except InputError:
            if required:
                raise
            return False  # a size that the model itself refuses
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in expected.values()):
            if not required:
                return False
            raise InputError("the model's own output holds NaN: check its weights and input size")
        held.append(Trial(feeds, expected, sizes))
        verified.append(sizes)
        return True

    usual = {"batch": BATCHES[0]} if source.options.batch == "dynamic" else {}
    if step is not None:
        usual["height"], usual["width"] = own_size(source)
    add_trial(usual, required=True)
    for feeds in source.sampler.flat(_FLAT_SEED, usual.get("batch"), source.preprocessing):
        with suppress(InputError):  # the model itself may refuse, say, a mask that hides everything
            held.append(Trial(feeds, run(feeds), usual, FLAT))
    for batch in BATCHES if "batch" in usual else ():
        add_trial(usual | {"batch": batch}, required=True)
    for sizes in other_sizes(usual, step, source.preprocessing) if step else ():
        if not (step and add_trial(cheaper_size(sizes, usual, step))):
            add_trial(sizes)
    notes = cross_conditions(captured.conditions, verified, step, add_trial)

    remembered: dict[tuple[int, bool], Feeds] = {}

    def expected_for(key: tuple[int, bool], feeds: Feeds) -> Feeds:
        """Each runtime is checked on the same images, so small outputs are computed only once."""
        outputs = remembered.get(key) or run(feeds)
        if sum(array.nbytes for array in outputs.values()) * len(remembered) < _REMEMBERED_BYTES:
            remembered[key] = outputs
        return outputs

    def real_trials(count: int | None = most) -> Iterator[Trial]:
        for number, feeds in enumerate(islice(real_inputs(source, images), count)):
            sizes = dict(usual)
            if step is not None:
                image = next(filter(source.sampler.follows_size, source.inputs))
                sizes["height"], sizes["width"] = feeds[image.name].shape[-2:]
            yield Trial(feeds, expected_for((number, False), feeds), sizes, REAL)
            if number < _LETTERBOXED_IMAGES and source.preprocessing:
                name = source.inputs[0].name
                boxed = feeds | {name: feeds[name].copy()}
                flatten_image(boxed[name], source.preprocessing, letterbox=True)
                yield Trial(boxed, expected_for((number, True), boxed), sizes, REAL)

    notes += _require_informative_outputs(source, captured, held, real_trials(None))
    sorts = any(
        n.op_type in ("TopK", "NonMaxSuppression") for n in captured.model.graph.all_nodes()
    )
    return Trials(held, run, source.task, real_trials, notes, sorts, step)


def _require_informative_outputs(
    source: Source, captured: Capture, held: list[Trial], real: Iterable[Trial]
) -> list[str]:
    """Adds real inputs to `held` until the outputs are neither empty nor all one value.

    Such outputs would match almost any graph. If no input helps, this raises or returns a note.
    """
    declared = zip(source.outputs, captured.model.graph.outputs, strict=True)
    never_filled = {name for name, value in declared if 0 in (value.shape or ())}

    def gap(trials: Sequence[Trial]) -> str | None:
        values = {
            name: [own for trial in trials if (own := trial.expected[name]).size]
            for name in source.outputs
        }
        for name, arrays in values.items():
            if not arrays and name not in never_filled:
                return f"the output {name} is empty"
        if all(
            len({end for a in own for end in (a.min(), a.max())}) < 2 for own in values.values()
        ):
            return _CONSTANT
        return None

    remaining = iter(real)
    while (found := gap(held)) and (trial := next(remaining, None)):
        if gap([*held, trial]) != found:
            held.append(trial)
    if found == _CONSTANT and not source.trained:
        return [f"{found} for every input tried, so the comparison says little"]
    if found:
        raise empty_outputs_error(f"{found} for every input tried")
    return []
