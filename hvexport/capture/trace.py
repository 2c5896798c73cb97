"""From a Source to an ONNX graph that computes the same, before any rewrite."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain

import onnx_ir as ir
import torch
from onnx_ir.passes.common import OutputFixPass

from hvexport.capture import frozen_batch
from hvexport.capture.locations import explain
from hvexport.capture.onnx_file import read_onnx
from hvexport.capture.program import Axes, Condition, Program, export, quiet
from hvexport.capture.symbolic import contiguous_views
from hvexport.capture.torch_internals import VALUE_READ_ERRORS
from hvexport.capture.torchscript import trace_with_torchscript
from hvexport.capture.translate import UntraceableError, fold_small_constants, translate
from hvexport.capture.value_reads import Read, ValueReads
from hvexport.graph.edit import fresh_name
from hvexport.runtime.contention import untimed_threads
from hvexport.runtime.errors import HvexportError, InputError
from hvexport.runtime.memory import trim_heap
from hvexport.runtime.progress import log
from hvexport.runtime.tensor_spec import Array, Feeds
from hvexport.sources.module_state import attributes_restored
from hvexport.sources.sampling import Size
from hvexport.sources.source import Source
from hvexport.sources.threads import torch_threads

TRACING_SEED = 0
_SQUEEZE = torch.ops.aten.squeeze.default


@dataclass(frozen=True)
class Capture:
    model: ir.Model
    conditions: list[Condition] = field(default_factory=list)
    has_bare_squeeze: bool = (
        False  # whether a bare squeeze() drops a batch of 1 in PyTorch but not here
    )
    notes: list[str] = field(default_factory=list)


def capture(source: Source, size: Size | None = None, images: Iterable[Feeds] = ()) -> Capture:
    """`size` is the image size to trace at, if that is dynamic. `images` are any real inputs."""
    dynamic = source.options.batch == "dynamic"
    if source.module is None:
        with quiet():
            model, squeezes = read_onnx(source, _dynamic_axes(source, dynamic))
        return Capture(model, has_bare_squeeze=squeezes)
    try:
        with quiet(), contiguous_views() if source.options.dynamic_size else nullcontext():
            if dynamic:
                captured = _any_batch(source, size)
            elif source.batch == 1:
                captured = _batch_of_one(source, size)
            else:
                captured = _fixed_batch(source, size)
            fold_small_constants(captured.model)
    except UntraceableError as refusal:
        log.info("torch.export cannot take the model: trying the TorchScript tracer")
        with quiet():
            captured = _with_torchscript(source, size, images, refusal)
    return captured


def _with_torchscript(
    source: Source, size: Size | None, images: Iterable[Feeds], refusal: UntraceableError
) -> Capture:
    axes = _dynamic_axes(source, source.options.batch == "dynamic")
    noise = source.sample(TRACING_SEED, size=size)
    # A detector may take a shortcut when it finds nothing, and the trace would keep that.
    non_empty = (
        feeds
        for feeds in chain([noise], images)
        if all(array.size for array in run_source(source, feeds).values())
    )
    feeds = next(non_empty, noise)
    if axes:
        _warm_up(source, feeds, axes)
    try:
        model, reads = trace_with_torchscript(source, feeds, axes)
    except HvexportError, MemoryError:
        raise
    except Exception as error:
        raise refusal from error
    notes = ["traced with TorchScript, since torch.export cannot take the model"]
    return Capture(model, notes=notes + _checks_note(reads))


def _checks_note(reads: Sequence[Read]) -> list[str]:
    locations = dict.fromkeys(
        str(read.location) for read in reads if read.is_check and read.of_contents
    )
    more = f" and {len(locations) - 1} more" * (len(locations) > 1)
    return [f"the file leaves out the check on values in {p}{more}" for p in list(locations)[:1]]


def _fixed_batch(source: Source, size: Size | None, batch: int | None = None) -> Capture:
    feeds = source.sample(TRACING_SEED, batch=batch, size=size)
    return _converted(source, _program(source, feeds, _dynamic_axes(source, False)), feeds)


def _batch_of_one(source: Source, size: Size | None) -> Capture:
    """A model that squeezes its batch axis away is traced at a larger batch, then fixed at 1."""
    direct: Capture | InputError
    try:
        direct = _fixed_batch(source, size)
        if not direct.has_bare_squeeze:
            return direct
    except InputError as error:
        if _runs(source):
            raise
        direct = error
    try:
        general = _any_batch(source, size)
    except InputError:
        general = None
    if general is not None and general.has_bare_squeeze:
        _fix_batch(general.model)
        conditions = [c for c in general.conditions if "batch" not in c.axes]
        return replace(general, conditions=conditions)
    if isinstance(direct, InputError):
        raise direct
    return replace(direct, has_bare_squeeze=False)


def _runs(source: Source) -> bool:
    try:
        run_source(source, source.sample(TRACING_SEED))
    except InputError:
        return False
    return True


def _fix_batch(model: ir.Model) -> None:
    for value in (*model.graph.inputs, *(v for node in model.graph for v in node.outputs)):
        if value.shape is not None:
            value.shape = value.shape.evaluate({"batch": 1})


def _any_batch(source: Source, size: Size | None) -> Capture:
    feeds = source.sample(TRACING_SEED, batch=frozen_batch.BATCHES[0], size=size)
    axes = _dynamic_axes(source, True)
    conditions = []
    try:
        program = _program(source, feeds, axes)
        conditions = program.conditions
        if "batch" not in program.frozen:
            return _converted(source, program, feeds)
    except UntraceableError:
        pass  # code that needs a real integer may still trace at two fixed sizes
    small, large = (_fixed_batch(source, size, batch) for batch in frozen_batch.BATCHES)
    frozen_batch.make_batch_dynamic(small.model, large.model)
    return replace(small, conditions=conditions + small.conditions)


def _dynamic_axes(source: Source, batch: bool) -> Axes:
    axes = {spec.name: {0: "batch"} if batch and spec.batched else {} for spec in source.inputs}
    if source.options.dynamic_size:
        own_size(source)
        for spec in filter(source.sampler.follows_size, source.inputs):
            axes[spec.name] |= {len(spec.shape) - 2: "height", len(spec.shape) - 1: "width"}
    return {name: named for name, named in axes.items() if named}


def fixed_size_hint(source: Source) -> str:
    """Resizing by the shorter side may have made the size dynamic without being asked."""
    if source.preprocessing and source.preprocessing.size_varies:
        return "Give --size and --crop-mode squash or letterbox, without --dynamic-size"
    return "Leave out --dynamic-size"


def own_size(source: Source) -> Size:
    if source.sampler.size is None:
        raise InputError("--dynamic-size needs an input of images, N x C x H x W")
    return source.sampler.size


def run_source(source: Source, feeds: dict[str, Array]) -> dict[str, Array]:
    if source.options.dynamic_size:
        # What PyTorch caches for each new size fragments the heap, by 160 MB for a large image.
        trim_heap()
    try:
        with torch_threads(untimed_threads()):
            return source.run(feeds)
    except MemoryError:
        raise
    except Exception as error:  # The user's code may raise anything.
        cause = str(error) if source.module is None else explain(error, source.module)
        shapes = ", ".join("x".join(map(str, array.shape)) for array in feeds.values())
        raise InputError(f"{source.name} itself fails on an input of {shapes} {cause}") from error


def _warm_up(source: Source, feeds: Feeds, axes: Axes) -> None:
    """Runs the model once, so that what it caches is for other dynamic sizes than the traced ones.

    The trace then takes the branch that computes a grid or a mask, and not the cached one.
    """
    free_batch = any("batch" in named.values() for named in axes.values())
    traced = next((len(feeds[spec.name]) for spec in source.inputs if spec.batched), 1)
    with suppress(InputError):  # verification reports a batch that the model itself refuses
        run_source(source, source.sample(TRACING_SEED, batch=traced + free_batch))


def _exported(source: Source, feeds: Feeds, axes: Axes) -> Program:
    """If an assert on tensor values stops the trace, traces again with the assert's real result."""
    assert source.module is not None and source.forward is not None
    try:
        return export(source, feeds, axes, {})
    except VALUE_READ_ERRORS:
        with torch.no_grad(), attributes_restored(source.module):
            tensors = list(map(torch.tensor, feeds.values()))
            with ValueReads(source.module) as watcher:
                source.forward(tensors)
        if not (checks := {read.line: read.value for read in watcher.reads if read.is_check}):
            raise
    return replace(export(source, feeds, axes, checks), notes=_checks_note(watcher.reads))


def _program(source: Source, feeds: dict[str, Array], axes: Axes) -> Program:
    assert source.module is not None
    if any(feeds[spec.name].shape != spec.shape for spec in source.inputs):
        run_source(source, feeds)
    if axes:
        _warm_up(source, feeds, axes)
    try:
        program = _exported(source, feeds, axes)
    except HvexportError, MemoryError:
        raise
    except Exception as error:
        cause = explain(error, source.module).rstrip(".:")
        if "data-dependent" in cause:
            cause = cause.partition("Could not")[0] + "Python reads a tensor's value, as in `if`"
        raise UntraceableError(
            f"stage capture: torch.export cannot trace the model {cause}. Write that line with "
            "tensor operators alone, such as torch.where"
        ) from error
    for meaning in ("height", "width"):
        if meaning in program.frozen:
            raise InputError(
                f"the {meaning} cannot be dynamic: {program.frozen[meaning]} fixes it. "
                f"{fixed_size_hint(source)}, and export once for each size"
            )
    return program


def _converted(source: Source, program: Program, feeds: dict[str, Array]) -> Capture:
    squeezes = any(node.target is _SQUEEZE for node in program.exported.graph.nodes)
    model = translate(program.exported, source.options.opset, program.symbols)
    OutputFixPass()(model)  # a tensor returned twice needs a value for each name
    graph = model.graph
    for number, value in enumerate(v for node in graph for v in node.outputs):
        value.name = f"t_{number}"
    ends = [
        *zip(graph.inputs, feeds, strict=True),
        *zip(graph.outputs, source.outputs, strict=True),
    ]
    for value, name in ends:
        if name in graph.initializers:
            graph.initializers[name].name = fresh_name(graph, name)
        value.name = name
    return Capture(model, program.conditions, squeezes, program.notes)
