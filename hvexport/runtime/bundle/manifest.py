"""What `bundle.json` holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.plugins import has_plugin
from hvexport.runtime.bench.timing import Latency
from hvexport.runtime.formats import BUNDLE_FORMAT
from hvexport.runtime.machine import Machine
from hvexport.runtime.records import FLATTENED, stored_as
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import Accuracy
from hvexport.runtime.tasks.meter import Metrics
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tasks.registry import HasMetrics, task_from_record, task_record
from hvexport.runtime.tensor_spec import TensorSpec

Checked = Literal["run", "simulated", "unchecked"]


@dataclass
class SourceRecord:
    name: str
    trained: bool
    weights_hash: str
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class RewriteRecord:
    name: str
    effect: str
    count: int


@dataclass
class RewriteReport:
    steps: list[RewriteRecord] = field(default_factory=list)
    nodes_before: int = 0
    nodes_after: int = 0
    transposes_before: int = 0
    transposes_after: int = 0


@dataclass
class ReferenceRow(HasMetrics):
    """The source model's measurements, from the same interleaved benchmark as the candidates'."""

    name: str = "PyTorch"
    size_bytes: int | None = None
    latency: Latency | None = None
    metrics: Metrics = field(default_factory=dict, metadata=FLATTENED)


@dataclass
class LayerRecord:
    """`error` is what INT8 adds at this layer, whether or not it was left in float."""

    module: str
    precision: str
    error: float | None = None


@dataclass(frozen=True)
class KernelCounts:
    """What the runtime's compiler made of a graph, read from its kernel plan."""

    kernels: int
    fused_attentions: int
    attentions: int

    def __str__(self) -> str:
        fused = f", {self.fused_attentions} of {self.attentions} attentions fused"
        return f"{self.kernels} kernels" + fused * bool(self.attentions)


@dataclass
class Candidate:
    """One way to run the model on one target, where its `name` is unique.

    `roles` gives the role of each of `files`, and candidates may share files. A candidate that the
    bundle does not keep has no files, and `rejected` says why.
    """

    name: str
    target: str
    precision: str
    files: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    int8_share: float = 0.0
    tuning: dict[str, Any] = field(default_factory=dict)
    checked: Checked = "run"
    accuracy: Accuracy | None = None
    stored_error: float | None = None
    """The error on the bundle's stored inputs at build time, which a device must reproduce."""
    latency: Latency | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    layers: list[LayerRecord] = field(default_factory=list)
    rejected: str | None = None
    roles: list[str] = field(default_factory=list)
    role: Literal["deployable", "unoptimized", "alternative"] = "deployable"
    """An unoptimized export is built and timed only for comparison. An alternative is for another
    kind of CPU: the build validates it, and leaves the timing to `bench` on the device."""
    kernel_counts: KernelCounts | None = None

    @property
    def key(self) -> str:
        return f"{self.target}/{self.name}"

    @property
    def is_unoptimized(self) -> bool:
        return self.role == "unoptimized"

    def model_files(self, locate: Callable[[str], Path]) -> list[ModelFile]:
        return list(map(ModelFile, self.roles, map(locate, self.files)))

    @property
    def shown_precision(self) -> str:
        return "mixed" if self.precision == "int8" and self.int8_share < 0.5 else self.precision


@dataclass
class Selection:
    """The candidate that `load` takes for a target, and where it was chosen."""

    candidate: str
    machine: Machine
    threads: int | None = None
    device: str | None = None
    by: Literal["build", "bench"] = "build"
    latency_ms: float | None = None
    """The latency that `bench` measured on that machine."""


@dataclass
class Manifest:
    source: SourceRecord
    inputs: list[TensorSpec[int | str]]
    outputs: list[TensorSpec[int | str]]
    machine: Machine
    """The build machine. The build's latencies apply to it, with `threads` threads."""
    threads: int | None = None
    preprocessing: Preprocessing | None = None
    labels: list[str] | None = None
    budget: Budget = field(default_factory=Budget)
    rewrites: RewriteReport = field(default_factory=RewriteReport)
    reference: ReferenceRow = field(default_factory=ReferenceRow)
    candidates: list[Candidate] = field(default_factory=list)
    selected: dict[str, Selection] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    task_record: dict[str, Any] = field(
        default_factory=lambda: task_record(Task()), metadata=stored_as("task")
    )
    busy: bool = False
    """Whether other work disturbed the build's timings. If so, they were not used to select."""
    format_version: int = BUNDLE_FORMAT.version
    build_id: str = ""
    hashes: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file. This and `build_id` are set when the bundle is published."""

    @property
    def title(self) -> str:
        return self.source.name + ("" if self.source.trained else " (untrained)")

    @property
    def batch(self) -> int:
        """The size of the batch axis; 1 where that is dynamic, or where there is none."""
        size = next((spec.shape[0] for spec in self.inputs if spec.batched and spec.shape), 1)
        return size if isinstance(size, int) else 1

    @property
    def task(self) -> Task:
        return task_from_record(self.task_record)

    @property
    def stored_task(self) -> Task:
        """The task used to measure `stored_error`. Version 1 treated all outputs as scores."""
        if self.format_version > 1:
            return self.task
        return Task(scores=tuple(spec.name for spec in self.outputs))

    @property
    def kept(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.rejected is None]

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(candidate.target for candidate in self.kept))

    def is_selected(self, candidate: Candidate) -> bool:
        selection = self.selected.get(candidate.target)
        return selection is not None and selection.candidate == candidate.name


def default_candidate(candidates: Sequence[Candidate]) -> Candidate:
    """The candidate that is usually fastest on a CPU, for when timings are unreliable."""
    order = ("int8", "fp32", "bf16", "mixed", "fp16")
    return min(
        candidates,
        key=lambda item: (order.index(item.shown_precision), not has_plugin(item.roles)),
    )
