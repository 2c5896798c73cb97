"""An existing ONNX file as a source, and the metadata keys of the files that hvexport writes."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from hvexport.options.model import ModelOptions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Feeds, InputSpec
from hvexport.sources.arguments import with_batch
from hvexport.sources.outputs import kept_outputs
from hvexport.sources.task_choice import StatedTask

SOURCE = "hvexport.source"
WEIGHTS = "hvexport.weights"
WEIGHTS_HASH = "hvexport.weights_hash"
PREPROCESSING = "hvexport.preprocessing"
LABELS = "hvexport.labels"
TASK = "hvexport.task"


@dataclass(frozen=True)
class OnnxFile:
    inputs: tuple[InputSpec, ...]
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None
    task: StatedTask
    trained: bool
    weights_hash: str
    run: Callable[[Feeds], Feeds]


def load_onnx(path: Path, options: ModelOptions) -> OnnxFile:
    if options.has_examples:
        raise InputError("example arguments are for a PyTorch model: give an ONNX file `inputs`")
    for flag in ("weights", "pretrained", "features", "args"):
        if getattr(options, flag):
            raise InputError(f"--{flag.replace('args', 'arg')} does not apply to an ONNX file")
    try:
        model = ir.load(path, format="protobuf")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise InputError(f"{path} is truncated, damaged or not an ONNX file") from error
    try:
        # The graph as written is the reference, not the runtime's rewriting of it.
        settings = {"graph_optimization_level": "ORT_DISABLE_ALL"}
        session = open_session("onnxruntime", path, settings=settings, timed=False)
    except SessionError as error:
        raise InputError(f"{path}: {error}") from error
    metadata = model.metadata_props
    preprocessing, labels, task = _stored_settings(metadata, path)
    values = [value for value in model.graph.inputs if not value.is_initializer()]
    inputs = _inputs(values, options, options.size or preprocessing.size)
    return OnnxFile(
        inputs,
        preprocessing,
        labels,
        task,
        trained=not options.untrained and metadata.get(WEIGHTS) != "untrained",
        weights_hash=_hash_weights(model),
        run=lambda feeds: kept_outputs(session.run(feeds), options.keep_outputs),
    )


def _stored_settings(
    metadata: Mapping[str, str], path: Path
) -> tuple[Preprocessing, tuple[str, ...] | None, StatedTask]:
    try:
        stored, labels = (json.loads(metadata.get(key, "null")) for key in (PREPROCESSING, LABELS))
        preprocessing = Preprocessing.from_json(stored) if stored else Preprocessing()
        task = StatedTask(**json.loads(metadata.get(TASK, "{}")))
        return preprocessing, tuple(map(str, labels)) if labels else None, task
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"the hvexport metadata in {path} is damaged: export it again") from error


def _inputs(
    values: list[ir.Value], options: ModelOptions, size: tuple[int, int]
) -> tuple[InputSpec, ...]:
    names = [value.name or "" for value in values]
    given = {s.name or name: s for s, name in zip(options.inputs, names, strict=False)}
    if not names or len(options.inputs) > len(names) or given.keys() - set(names):
        raise InputError(f"the file's inputs are: {', '.join(names) or 'none'}")
    specs = [_spec(value, given.get(value.name or ""), size) for value in values]
    inputs = with_batch(specs, options)
    for value, spec in zip(values, inputs, strict=True):
        if value.shape is None:
            continue
        fixed = {axis: dim for axis, dim in enumerate(value.shape) if isinstance(dim, int)}
        asked = spec.shape
        if options.size and len(asked) == 4 and spec is inputs[0]:
            asked = (*asked[:2], *options.size)
        freed = [0] * (options.batch == "dynamic" and spec.batched) + [2, 3] * options.dynamic_size
        if len(asked) != len(value.shape) or any(
            axis in freed or asked[axis] != dim for axis, dim in fixed.items()
        ):
            raise InputError(
                f"the file fixes {spec.name} at {value.shape}: for another batch or size, "
                "export from the PyTorch model"
            )
    return inputs


def _spec(value: ir.Value, given: InputSpec | None, size: tuple[int, int]) -> InputSpec:
    if not isinstance(value.type, ir.TensorType):
        raise InputError(f"the file's input {value.name} is not a tensor")
    spec = InputSpec(value.name or "", (), value.type.dtype.numpy().name)
    if given:
        return replace(spec, shape=given.shape)
    dims = list(value.shape or ())
    defaults = dict(enumerate((1, 3, *size) if len(dims) == 4 else (1,)))
    shape = [dim if isinstance(dim, int) else defaults.get(i, 0) for i, dim in enumerate(dims)]
    if not shape or min(shape) < 1:
        raise InputError(
            f"the file leaves {spec.name}'s shape open: give --input {spec.name}=SHAPE"
        )
    return replace(spec, shape=tuple(shape))


def _hash_weights(model: ir.Model) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(model.graph.initializers.items()):
        assert value.const_value is not None
        digest.update(f"{name}{value.const_value.shape}".encode())
        digest.update(value.const_value.tobytes())
    return digest.hexdigest()
