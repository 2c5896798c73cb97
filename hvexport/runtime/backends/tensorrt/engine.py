"""Building an engine from ONNX, as a strongly typed network, on TensorRT 10.3, 11 and RTX.

The graph's own types set the precision. TensorRT-RTX builds without a GPU; the others need one.
"""

import re
from collections import deque
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.backends.tensorrt.cuda import gpu_problem
from hvexport.runtime.backends.tensorrt.install import tensorrt_hint
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.runtime.bench.profile import module_of
from hvexport.runtime.errors import InputError
from hvexport.runtime.machine import is_installed
from hvexport.runtime.records import write_atomically

_OLDEST = (10, 3)
_KEPT_WARNINGS = 32


class TensorRtUnavailable(InputError):
    """Nothing is wrong with the model: this machine cannot build engines."""


@cache
def tensorrt() -> Any:
    """The installed bindings. If both are installed: TensorRT with a GPU, TensorRT-RTX without."""
    names = [name for name in ("tensorrt", "tensorrt_rtx") if is_installed(name)]
    if not names:
        raise TensorRtUnavailable(f"TensorRT is not installed: {tensorrt_hint()}")
    name = names[-1] if len(names) > 1 and gpu_problem() else names[0]
    try:
        trt = import_module(name)
    except (ImportError, OSError) as error:
        raise TensorRtUnavailable(f"{name} does not load ({error}): {tensorrt_hint()}") from error
    if not is_rtx(trt) and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise TensorRtUnavailable(
            f"TensorRT {trt.__version__} is older than 10.3: {tensorrt_hint()}"
        )
    return trt


def is_rtx(trt: Any) -> bool:
    return bool(trt.__name__ == "tensorrt_rtx")


def tensorrt_version() -> str:
    trt = tensorrt()
    return f"{'RTX ' * is_rtx(trt)}{trt.__version__}"


@cache
def logger() -> Any:
    """TensorRT keeps the first logger it is given. Its `errors` say why a call returned None."""
    trt = tensorrt()

    class Logger(trt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.warnings: deque[str] = deque(maxlen=_KEPT_WARNINGS)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif int(severity) == int(trt.ILogger.WARNING):
                self.warnings.append(message)

    return Logger()


def logged_cause() -> str:
    # Without a driver, error 35 is logged beside every real cause.
    causes = [line for line in logger().errors if not re.search(r"cuda ?error:? 35", line, re.I)]
    logger().errors.clear()
    return " ".join(" ".join(causes[:2]).split())[:500] or "it gave no reason"


def build_engine(
    model: Path | bytes, options: EngineOptions | None = None, timing_cache: Path | None = None
) -> bytes:
    """The serialized engine. `timing_cache` speeds up later builds; RTX has no use for it."""
    trt, options = tensorrt(), options or EngineOptions()
    logger().errors.clear()
    try:
        builder = trt.Builder(logger())
    except TypeError as error:  # how the bindings report a null builder
        cause = gpu_problem() or logged_cause()
        raise TensorRtUnavailable(
            f"TensorRT cannot build here: {cause}. Build on the device with bench.pyz, "
            "or pip install 'hvexport[tensorrt-rtx]', which needs no GPU"
        ) from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger())
    content = model if isinstance(model, bytes) else model.read_bytes()
    if not parser.parse(content):
        raise SessionError(_parse_failure(parser))

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and too coarse to be called FP32
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # keeps each layer's precision
    if options.workspace_mb is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace_mb << 20)
    _add_profile(builder, network, config, options)
    _choose_gpus(config, options.compute_capabilities)
    if timing_cache:
        known = timing_cache.read_bytes() if timing_cache.exists() else b""
        # A cache from another version or GPU is refused; start afresh then.
        for stored in (known, b""):
            timings = config.create_timing_cache(stored)
            if timings is not None and config.set_timing_cache(timings, False):
                break

    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise SessionError(
            f"TensorRT cannot build the engine: {logged_cause()}. Try a larger workspace, "
            "a smaller batch or another precision"
        )
    if timing_cache and (timings := config.get_timing_cache()) is not None:
        timing_cache.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(timing_cache, bytes(timings.serialize()))
    return bytes(engine)


def _parse_failure(parser: Any) -> str:
    error = parser.get_error(0)
    cause = " ".join(error.desc().split())[:400]
    if not error.node_operator():
        return f"TensorRT cannot read the model: {cause}"
    # The parser reports an unknown operator as a missing plug-in, and some unsupported ones only as
    # "false".
    if "plugin" in cause.lower() or cause == "false":
        cause = "it has no such operator"
    module = module_of(error.node_name())
    where = f"in module {module}" if module else f"at node {error.node_name() or error.node()}"
    return (
        f"TensorRT {tensorrt_version()} cannot take {error.node_operator()} {where}: {cause}. "
        "Replace that operation in the model, or use another target"
    )


def _add_profile(builder: Any, network: Any, config: Any, options: EngineOptions) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    dynamic = {value.name: list(value.shape) for value in inputs if -1 in tuple(value.shape)}
    if not dynamic:
        return
    profile = builder.create_optimization_profile()
    for name, shape in dynamic.items():
        by_batch = [[batch, *shape[1:]] for batch in (1, 1, options.max_batch)]
        shapes = options.shapes.get(name, by_batch)
        ranks = [len(limit) for limit in shapes]
        if ranks != [len(shape)] * 3 or not all(
            1 <= low <= usual <= high and (fixed == -1 or low == high == fixed)
            for fixed, low, usual, high in zip(shape, *shapes, strict=True)
        ):
            raise InputError(
                f"input {name} has the dynamic shape {shape}: TensorRT needs its smallest, "
                f"usual and largest shape, in that order, and got {options.shapes.get(name)}"
            )
        profile.set_shape(name, *shapes)
    config.add_optimization_profile(profile)


def _choose_gpus(config: Any, capabilities: list[str]) -> None:
    trt = tensorrt()
    if not capabilities:
        return
    if not is_rtx(trt):
        raise InputError(
            "standard TensorRT builds for the GPU that it runs on: leave out the compute "
            "capability, or use TensorRT-RTX"
        )
    members = trt.ComputeCapability.__members__
    known = {name.removeprefix("SM"): value for name, value in members.items() if name != "NONE"}
    config.num_compute_capabilities = len(capabilities)
    for index, text in enumerate(capabilities):
        capability = known.get(re.sub(r"^SM_?|\.", "", text.upper()))
        if capability is None or not config.set_compute_capability(capability, index):
            raise InputError(
                f"TensorRT {tensorrt_version()} cannot build for compute capability {text!r} "
                f"here: it supports {', '.join(known).lower()}"
            )
