"""The options of `build`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvexport.options.declaration import (
    API_ONLY,
    NAMES,
    PATH,
    SWITCH,
    TEXT,
    WHOLE_NUMBER,
    Kind,
    Option,
    one_of,
)
from hvexport.options.export import GraphOptions, Images
from hvexport.options.model import PathName
from hvexport.options.parsers import parse_names
from hvexport.runtime.backends.native.backend import NativeBackend
from hvexport.runtime.backends.native.files import ARCHITECTURES
from hvexport.runtime.backends.registry import BACKENDS, check_threads, find_backend
from hvexport.runtime.backends.tensorrt.options import EngineOptions
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.budget import PRECISIONS, Budget

Tuning = Mapping[str, Mapping[str, Any]]
_TABLE = Kind(None, dict[str, Any], "a table")


@dataclass(frozen=True, kw_only=True)
class BuildOptions(GraphOptions):
    targets: Option[str | Sequence[str], tuple[str, ...]] = Option(
        (),
        NAMES,
        f"Any of {', '.join(BACKENDS)}. By default, those that run on a CPU.",
        "T",
        parse=parse_names,
        flag="--target",
        choices=BACKENDS.keys,
    )
    precision: Option[str | Sequence[str], tuple[str, ...]] = Option(
        "auto",
        NAMES,
        "auto (the default), or any of fp32, fp16, bf16 and int8, which must then all pass.",
        "P",
        parse=parse_names,
        recipe_key="precisions",
        choices=lambda: ("auto", *PRECISIONS),
    )
    calibration: Option[Images | None, Images | None] = Option(
        None, PATH, "Images, tensors or a calibration table, for INT8.", "IMAGES|TABLE.json"
    )
    threads: Option[int | None, int | None] = Option(
        None, WHOLE_NUMBER, "The thread count to tune for. By default, all cores.", "N"
    )
    cpu: Option[str | Sequence[str], tuple[str, ...]] = Option(
        (),
        NAMES,
        "Compile native and plugins for this architecture too. May be repeated.",
        "|".join(ARCHITECTURES),
        parse=parse_names,
        choices=lambda: ARCHITECTURES,
    )
    plugins: Option[bool, bool] = Option(
        False, SWITCH, "Also build the fused kernels as plugins for ONNX Runtime and OpenVINO."
    )
    effort: Option[str, str] = Option(
        "normal",
        TEXT,
        "How long to rank layers and to benchmark.",
        "normal|high",
        parse=one_of("normal", "high"),
    )
    ranges: Option[str, Any] = Option(
        "error",
        TEXT,
        "How activation ranges are chosen: error (the default), minmax, percentile or entropy.",
        "METHOD",
        parse=one_of("error", "minmax", "percentile", "entropy"),
    )
    this_cpu_only: Option[bool, bool] = Option(
        False, SWITCH, "Let INT8 rely on this CPU's VNNI, and keep nothing for other CPUs."
    )
    exact_activations: Option[bool, bool] = Option(
        False, SWITCH, "Do not approximate GELU and SiLU in INT8 models."
    )
    budget: Option[Budget | Mapping[str, float], Budget] = Option(
        Budget(),
        _TABLE,
        "The accuracy limits: a Budget, or a mapping of some of its fields.",
        group=Budget,
    )
    engine: Option[EngineOptions | Mapping[str, Any], EngineOptions] = Option(
        EngineOptions(),
        _TABLE,
        "For TensorRT: EngineOptions, or a mapping of some of its fields.",
        group=EngineOptions,
    )
    timing_cache: Option[PathName | None, Path | None] = Option(
        None, PATH, "TensorRT: a timing cache to reuse.", "FILE", parse=Path
    )
    replay: Option[PathName | None, Path | None] = Option(
        None,
        Kind(Path),
        "Reuse the tuning choices of this bundle or baseline, instead of tuning again.",
        "BUNDLE|BASELINE",
        parse=Path,
    )
    tuning: Option[Tuning | None, Tuning | None] = Option(
        None,
        API_ONLY,
        "Tuning choices to reuse: each candidate's `tuning`, keyed by target/name.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for target in self.targets:
            find_backend(target)
        if not set(self.named_precisions) <= set(PRECISIONS):
            raise InputError(
                f"the precision is auto or any of {', '.join(PRECISIONS)}, "
                f"not {', '.join(self.precision)}"
            )
        if unknown := set(self.cpu) - set(ARCHITECTURES):
            raise InputError(f"the cpu must be {' or '.join(ARCHITECTURES)}, not {min(unknown)!r}")
        if self.cpu and not (self.plugins or self.asks_for(NativeBackend.name)):
            raise InputError("--cpu is for the fused kernels: add --target native, or --plugins")
        check_threads(self.threads)

    def asks_for(self, target: str) -> bool:
        """Whether the user named the target, or gave an option that only it takes."""
        implied = [NativeBackend.name] if self.cpu and not self.plugins else []
        return target in (self.targets or implied)

    @property
    def named_precisions(self) -> tuple[str, ...]:
        """The precisions asked for by name; none for `auto`."""
        return () if self.precision == ("auto",) else self.precision
