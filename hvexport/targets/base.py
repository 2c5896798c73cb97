"""The Target interface: what the build machine needs to know about one runtime."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from hvexport.graph.files import file_bytes
from hvexport.graph.statistics import GraphStatistics
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.options.build import BuildOptions
from hvexport.quantize.assignment import CostModel
from hvexport.quantize.plan import Integers
from hvexport.runtime.backends.base import MODEL, ModelFile, with_role
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME, open_session
from hvexport.runtime.backends.session import Session
from hvexport.runtime.bundle.manifest import KernelCounts

TuningConfig = Mapping[str, Any]
"""A value for each of a target's tuning parameters. It is JSON, and determines the files built."""

GRAPH, UNOPTIMIZED = "graph", "plain"
"""The tuning parameter that selects which graph a float model starts from, and the value that
selects the unoptimized export."""


@dataclass(frozen=True)
class Compiled:
    files: dict[Path, str]
    """Each file's role, which tells the target's back end how to open it."""
    settings: dict[str, Any] | None = None
    """Runtime settings that replace those from `Target.settings`."""
    can_run_here: bool = True
    notes: list[str] = field(default_factory=list)
    kernel_counts: KernelCounts | None = None


class Alternative(NamedTuple):
    name: str
    precision: str
    config: TuningConfig


class Target(ABC):
    name: str
    """The name of both the target and its back end."""
    suffix: str = ""
    """Follows the precision in its candidates' names, where two targets share a back end."""
    cost_model: CostModel
    precisions: tuple[str, ...]
    """The precisions that a user can request."""
    cpu_dependent: tuple[str, ...] = ()
    """The precisions that `auto` tries only if the CPU supports them."""
    half_in_graph: tuple[str, ...] = ()
    """The precisions whose float operators are FP16 in the file itself."""
    seldom_faster: tuple[tuple[str, Any], ...] = ()
    """Values of its tuning parameters that win too rarely to be tried without `--effort high`."""
    is_default: bool = True
    is_optional: bool = False
    """Whether a build that did not name it goes on without it, where it cannot be built."""
    verified_on: tuple[str, ...] = (REFERENCE_RUNTIME,)
    """The CPU runtimes that can check its lowered FP32 graph."""
    times_unoptimized: bool = False
    """Whether a build also times the unoptimized export on it."""
    untimed_choice: str | None = None
    """The precision to select when the build machine cannot run it."""
    export_note: str | None = None
    """What `hvexport onnx` leaves unchecked for this target."""

    def key(self, precision: str) -> str:
        """The key of its candidate in that precision."""
        return f"{self.name}/{precision}{self.suffix}"

    @property
    def kernels(self) -> str:
        """Whose kernels compute it. A graph is equally accurate on targets that share them."""
        return self.name

    def require_machine(self) -> None:
        """Raises an `InputError` if this machine cannot build for the target."""
        return

    def not_covered(self, model: ir.Model) -> str | None:
        """The part of the portable graph that the target cannot compile, and why, if any."""
        return None

    def auto_precisions(self) -> tuple[str, ...]:
        """The precisions that it has kernels for on this machine."""
        return self.precisions

    def tuning_parameters(self, precision: str) -> dict[str, tuple[Any, ...]]:
        """The choices whose best value depends on the model or machine. Defaults come first."""
        return {}

    def default_config(self, precision: str) -> dict[str, Any]:
        return {name: values[0] for name, values in self.tuning_parameters(precision).items()}

    def preferred_here(self, precision: str) -> dict[str, Any]:
        """The values that usually beat the defaults on this CPU. Tuning starts from them."""
        return {}

    def for_other_cpus(self, precision: str, config: TuningConfig) -> list[Alternative]:
        """What another kind of CPU would want in place of the candidate that was tuned here."""
        return []

    @abstractmethod
    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        """Lowers the portable graph in place, with integer kernels for the layers in `integers`."""

    def settings(self, precision: str, config: TuningConfig) -> dict[str, Any]:
        """The runtime's own options."""
        return {}

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        """Writes a lowered graph's files, named after `stem`.

        Raises `SessionError` if the runtime rejects the graph.
        """
        file = stem.with_suffix(".onnx")
        file.write_bytes(file_bytes(model.load()))
        return Compiled({file: MODEL})

    def open_for_accuracy(
        self, model: TemporaryModel, threads: int | None, settings: Mapping[str, Any]
    ) -> Session:
        """A session on this machine's CPU, for the search of the fallback level."""
        return open_session(self.name, model.path, threads=threads, settings=settings, timed=False)

    def can_be_timed(self) -> bool:
        """Whether this machine can time it. If not, the tuner compares `estimated_cost`."""
        return True

    def open_for_timing(
        self, model: TemporaryModel, options: BuildOptions, settings: Mapping[str, Any]
    ) -> Session:
        return open_session(self.name, model.path, threads=options.threads, settings=settings)

    def estimated_cost(self, model: TemporaryModel, options: BuildOptions) -> float | None:
        """A number that grows with the latency, or None if this machine cannot tell.

        Raises `SessionError` if the runtime rejects the graph.
        """
        return None

    def simulate(self, files: Sequence[ModelFile], threads: int | None) -> Session:
        """Simulates the compiled files on the CPU, for when this machine cannot run them."""
        raise NotImplementedError

    def statistics(self, files: Sequence[ModelFile]) -> GraphStatistics:
        """Statistics of the saved files, since the graph that a runtime compiles varies by CPU."""
        return onnx_statistics(with_role(files, MODEL)[0])


def onnx_statistics(file: Path | bytes) -> GraphStatistics:
    proto = onnx.load_from_string(file) if isinstance(file, bytes) else onnx.load(file)
    return GraphStatistics.of(ir.from_proto(onnx.shape_inference.infer_shapes(proto)))
