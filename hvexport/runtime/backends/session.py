"""The Session interface, which every back end implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hvexport.runtime.errors import CheckFailed, HvexportError
from hvexport.runtime.tensor_spec import Array


class SessionError(CheckFailed):
    """The runtime refused to compile or run a model."""


@dataclass(frozen=True)
class Kernel:
    """One step of the graph as the runtime compiled it."""

    name: str
    op: str
    precision: str
    ms: float


@dataclass(frozen=True)
class CpuFallback:
    """Layers that the device left to the CPU."""

    description: str
    is_main_work: bool
    """If so, the model cannot be said to run on the device."""


class Session(ABC):
    """A compiled model. Outputs belong to the caller: a later call never overwrites them."""

    input_names: list[str]
    output_names: list[str]
    facts: dict[str, Any]
    """Version, device, threads and float precision, as read back from the runtime."""
    built_engine: bytes | None = None
    """An engine that had to be built for this device, and is worth keeping."""
    cpu_fallback: CpuFallback | None = None
    """Known after the first run."""

    @abstractmethod
    def infer(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """The outputs for `inputs`, both in the model's order."""

    @abstractmethod
    def profile(self, feeds: Mapping[str, Array], runs: int = 10) -> list[Kernel]:
        """The median time of each kernel. Call it only once, on a session opened with `profile`."""

    def compute_ms(self) -> float | None:
        """The last call's time on an accelerator, without transfers."""
        return None

    def int8_share(self, feeds: Mapping[str, Array]) -> float | None:
        """The share of MACs that run in INT8, if the runtime may choose float instead."""
        return None

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self.infer([feeds[name] for name in self.input_names])
        return dict(zip(self.output_names, outputs, strict=True))


def session_error(what: str, error: Exception) -> SessionError:
    cause = re.sub(r"Exception from \S+:\d+:|Load model from .*? failed:", "", str(error))
    return SessionError(f"{what}: {' '.join(cause.split())[:600]}")


@contextmanager
def as_session_error(what: str) -> Iterator[None]:
    """Turn a runtime's own exceptions, which share no base class, into a `SessionError`."""
    try:
        yield
    except (HvexportError, MemoryError):
        raise
    except Exception as error:
        raise session_error(what, error) from error
