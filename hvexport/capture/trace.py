"""From a Source to an ONNX graph that computes the same, before any rewrite."""

from dataclasses import dataclass, field

import onnx_ir as ir
import torch
from onnx_ir.passes.common import OutputFixPass

from hvexport.capture import frozen_batch
from hvexport.capture.onnx_file import read_onnx
from hvexport.capture.places import explain
from hvexport.capture.program import Axes, Condition, Program, export, quiet
from hvexport.capture.source import Source
from hvexport.capture.translate import fold_small_constants, translate
from hvexport.graph.edit import Array, fresh_name
from hvexport.runtime.errors import HvexportError, InputError

Size = tuple[int, int]
TRACING_SEED = 0
_SQUEEZE = torch.ops.aten.squeeze.default


@dataclass(frozen=True)
class Capture:
    model: ir.Model
    conditions: list[Condition] = field(default_factory=list)
    keeps_batch: bool = False  # a squeeze() with no axis, which PyTorch lets take a batch of 1


def capture(source: Source, size: Size | None = None) -> Capture:
    """`size` is the one to trace at, where it is dynamic."""
    dynamic = source.options.batch == "dynamic"
    with quiet():
        if source.module is None:
            model, squeezes = read_onnx(source, _dynamic_axes(source, dynamic))
            return Capture(model, keeps_batch=squeezes)
        if dynamic:
            captured = _any_batch(source, size)
        elif source.inputs[0].shape[0] == 1:
            captured = _batch_of_one(source, size)
        else:
            captured = _fixed_batch(source, size)
        fold_small_constants(captured.model)
    return captured


def _fixed_batch(source: Source, size: Size | None, batch: int | None = None) -> Capture:
    feeds = source.sample(TRACING_SEED, batch=batch, size=size)
    return _converted(source, _program(source, feeds, _dynamic_axes(source, False)), feeds)


def _batch_of_one(source: Source, size: Size | None) -> Capture:
    """A model that squeezes its batch axis away is traced at a larger batch, then fixed at 1."""
    direct: Capture | InputError
    try:
        direct = _fixed_batch(source, size)
        if not direct.keeps_batch:
            return direct
    except InputError as error:
        if _runs(source):
            raise
        direct = error
    try:
        general = _any_batch(source, size)
    except InputError:
        general = None
    if general is not None and general.keeps_batch:
        _fix_batch(general.model)
        conditions = [c for c in general.conditions if "batch" not in c.axes]
        return Capture(general.model, conditions, True)
    if isinstance(direct, InputError):
        raise direct
    return Capture(direct.model, direct.conditions)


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
    except _UntraceableError:
        pass  # code that needs a real integer may still trace at two fixed sizes
    small, large = (_fixed_batch(source, size, batch) for batch in frozen_batch.BATCHES)
    frozen_batch.thaw(small.model, large.model)
    return Capture(small.model, conditions + small.conditions, small.keeps_batch)


def _dynamic_axes(source: Source, batch: bool) -> Axes:
    axes = {spec.name: {0: "batch"} if batch else {} for spec in source.inputs}
    if source.options.dynamic_size:
        for spec in source.inputs:
            if spec.shape[2:] == own_size(source):
                axes[spec.name] |= {2: "height", 3: "width"}
    return {name: named for name, named in axes.items() if named}


def own_size(source: Source) -> Size:
    for spec in source.inputs:
        if len(spec.shape) == 4:
            return spec.shape[2], spec.shape[3]
    raise InputError("--dynamic-size needs an input of images, N x C x H x W")


def run_source(source: Source, feeds: dict[str, Array]) -> dict[str, Array]:
    try:
        return source.run(feeds)
    except MemoryError:
        raise
    except Exception as error:  # The user's code may raise anything.
        cause = str(error) if source.module is None else explain(error, source.module)
        shapes = ", ".join("x".join(map(str, array.shape)) for array in feeds.values())
        raise InputError(f"{source.name} itself fails on an input of {shapes} {cause}") from error


class _UntraceableError(InputError):
    """The model runs, but not under `torch.export`."""


def _program(source: Source, feeds: dict[str, Array], axes: Axes) -> Program:
    assert source.module is not None
    if any(feeds[spec.name].shape != spec.shape for spec in source.inputs):
        run_source(source, feeds)  # fills the caches that some models keep, as a trace must not
    try:
        program = export(source, feeds, axes)
    except (HvexportError, MemoryError):
        raise
    except Exception as error:
        cause = explain(error, source.module).rstrip(".:")
        if "data-dependent" in cause:
            cause = cause.partition("Could not")[0] + "Python reads a tensor's value, as in `if`"
        raise _UntraceableError(
            f"stage capture: torch.export cannot trace the model {cause}. Write that line with "
            "tensor operators alone, such as torch.where"
        ) from error
    for meaning in ("height", "width"):
        if meaning in program.frozen:
            raise InputError(
                f"the {meaning} cannot be dynamic: {program.frozen[meaning]} fixes it. "
                "Leave out --dynamic-size, and export once for each size"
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
    return Capture(model, program.conditions, squeezes)
