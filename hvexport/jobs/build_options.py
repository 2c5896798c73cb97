"""What users can say about a build. The CLI, recipes and the API all pass through these checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hvexport.runtime.dataset import SampleSource
from hvexport.runtime.errors import InputError
from hvexport.runtime.metrics import PRECISIONS, Budget
from hvexport.runtime.sessions import check_target, check_threads
from hvexport.runtime.tensorrt_build import EngineOptions

_CHOICES = {
    "effort": ("normal", "high"),
    "ranges": ("error", "minmax", "percentile", "entropy"),
}


@dataclass(frozen=True)
class BuildOptions:
    targets: Sequence[str] = ()
    """By default, the two CPU targets."""
    precision: str | Sequence[str] = "auto"
    """`auto`, or one or more precisions, which must then all pass."""
    calibration: "SampleSource | None" = None
    val: "SampleSource | None" = None
    threads: int | None = None
    budget: Budget = field(default_factory=Budget)
    effort: str = "normal"
    ranges: str = "error"
    this_cpu_only: bool = False
    exact_activations: bool = False
    uint8_input: bool = False
    engine: EngineOptions = field(default_factory=EngineOptions)
    timing_cache: str | None = None
    tuning: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Choices to replay instead of timing: each candidate's `tuning`, by `target/name`."""

    def __post_init__(self) -> None:
        for name in ("targets", "precision"):
            value = getattr(self, name)
            listed = value.split(",") if isinstance(value, str) else value
            object.__setattr__(self, name, tuple(dict.fromkeys(listed)))
        for target in self.targets:
            check_target(target)
        if self.named and not set(self.named) <= set(PRECISIONS):
            raise InputError(
                f"the precision is auto or any of {', '.join(PRECISIONS)}, "
                f"not {', '.join(self.precision)}"
            )
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {' or '.join(choices)}, not {getattr(self, name)!r}")
        check_threads(self.threads)

    @property
    def named(self) -> tuple[str, ...]:
        """The precisions asked for by name; none for `auto`."""
        return () if tuple(self.precision) == ("auto",) else tuple(self.precision)


def engine_shapes(texts: Sequence[str]) -> dict[str, list[list[int]]]:
    """From texts such as `input=1x3x224x224,1x3x256x256,4x3x512x512`."""
    pairs = [text.partition("=") for text in texts]
    try:
        return {
            name: [[int(size) for size in shape.split("x")] for shape in shapes.split(",")]
            for name, _, shapes in pairs
        }
    except ValueError as error:
        raise InputError(
            "write --shapes as NAME=MIN,USUAL,MAX, as in input=1x3x64x64,1x3x224x224,4x3x512x512"
        ) from error
