"""What `bench` measured on one device, and its JSON file."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hvexport.runtime.bench.profile import ModuleTime
from hvexport.runtime.bench.timing import Latency
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import BENCH_FORMAT
from hvexport.runtime.machine import Machine, Thermals
from hvexport.runtime.records import dumps, from_json, stored_as, write_atomically
from hvexport.runtime.table import Row, table_of
from hvexport.runtime.text import Part, Printable, TextTable

FOLDER = "results"
_PROFILE_LINES = 25


@dataclass
class Measurement:
    """One candidate at one thread count and batch size. One that fails parity is not timed."""

    target: str
    candidate: str
    precision: str
    threads: int | None
    batch: int
    is_reference: bool = field(default=False, metadata=stored_as("baseline"))
    """The bundle's `model.onnx`, which speed-ups are measured against. It is never selected."""
    accuracy_checked: bool = True
    error: float | None = None
    failures: list[str] = field(default_factory=list)
    latency: Latency | None = None
    compute_ms: float | None = None
    throughput: float | None = None
    speedup: float | None = None
    load_s: float | None = None
    peak_mb: float | None = None
    int8_share: float | None = None
    """The share of an INT8 candidate's MACs that ran in INT8."""
    is_fallback: bool = False
    """It ran without its precision, or partly on the CPU, so it is selected only if it must be."""
    facts: dict[str, Any] = field(default_factory=dict)
    time_by_precision: dict[str, float] = field(default_factory=dict)
    modules: list[ModuleTime] = field(default_factory=list)

    @property
    def key(self) -> str:
        return f"{self.target}/{self.candidate}"


@dataclass(frozen=True)
class Choice:
    candidate: str
    threads: int | None
    device: str | None
    latency_ms: float
    too_close: list[str] = field(default_factory=list)
    """Candidates that the run could not tell apart from this one."""


@dataclass
class BenchResult(Printable):
    model: str
    build_id: str
    machine: Machine
    thermals_before: Thermals
    thermals_after: Thermals | None = None
    measurements: list[Measurement] = field(default_factory=list)
    fastest: dict[str, Choice] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    passed: bool = True
    selected: bool = False
    busy: bool = False
    """Whether other work disturbed the timings. `fastest` then holds the default choices."""
    notes: list[str] = field(default_factory=list)
    format: str = BENCH_FORMAT.name
    format_version: int = BENCH_FORMAT.version

    @property
    def place(self) -> str:
        """The machine, and any accelerators in it that were used."""
        devices = {str(item.facts.get("device", "CPU")) for item in self.measurements}
        return ", ".join([str(self.machine), *sorted(d for d in devices if d[:3] != "CPU")])

    def is_fastest(self, item: Measurement) -> bool:
        choice = self.fastest.get(item.target)
        if choice is None or item.is_reference or item.batch != self.measurements[0].batch:
            return False
        return (choice.candidate, choice.threads) == (item.candidate, item.threads)

    def parts(self, profile: bool = False) -> list[Part]:
        lines: list[Part] = [f"{self.model} on {self.place}", "", table_of(result_rows(self)), ""]
        legend = "fastest that passes; speed-up is over FP32 model.onnx"
        lines.append(f"* {'default choice' if self.busy else legend}; error on stored inputs")
        lines += result_notes(self)
        for item in filter(self.is_fastest, self.measurements if profile else ()):
            shares = ", ".join(
                f"{share:.0%} {name}" for name, share in item.time_by_precision.items()
            )
            lines += ["", f"{item.key}: kernel time is {shares}", _profile_table(item)]
        return lines

    def save(self, bundle: Path, file: Path | None = None) -> Path:
        """By default into the bundle's `results` folder, named after the device and the targets."""
        targets = sorted({item.target for item in self.measurements})
        name = "-".join([*re.findall(r"[a-z0-9]+", self.place.lower()[:120]), *targets])
        file = file or bundle / FOLDER / f"{name}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, dumps(self).encode())
        return file


def read_result(path: Path) -> BenchResult:
    return from_json(BenchResult, BENCH_FORMAT.read(path), str(path))


def check_replaceable(path: Path) -> None:
    """Refuses to overwrite a baseline, a calibration table or any other file named by mistake."""
    if path.exists() and path.stat().st_size:
        try:
            BENCH_FORMAT.read(path)
        except InputError as error:
            raise InputError(
                f"{path} exists and is not a bench result: remove it, or use another -o"
            ) from error


def result_rows(result: BenchResult) -> list[Row]:
    rows = []
    for item in result.measurements:
        row = Row(item.key, item.precision, _result_text(item), result.is_fastest(item))
        row.threads, row.batch, row.error = item.threads, item.batch, item.error
        row.load_s, row.peak_mb, row.compute_ms = item.load_s, item.peak_mb, item.compute_ms
        row.throughput, row.speedup, row.int8_share = item.throughput, item.speedup, item.int8_share
        if latency := item.latency:
            row.latency_ms, row.p90_ms, row.p99_ms = latency.p50_ms, latency.p90_ms, latency.p99_ms
            row.margin = latency.margin
        rows.append(row)
    return rows


def result_notes(result: BenchResult) -> list[str]:
    notes = []
    for target, choice in result.fastest.items():
        word = "selected" if result.selected else "default" if result.busy else "fastest"
        note = f"{word} for {target}: {choice.candidate}"
        if choice.too_close:
            note += f" (too close to rank against {', '.join(choice.too_close)})"
        notes.append(note)
    notes += [f"{target} was not run: {reason}" for target, reason in result.skipped.items()]
    return notes + result.notes


def _profile_table(item: Measurement) -> TextTable:
    total = sum(module.ms for module in item.modules) or 1.0
    lines = [["module", "ms", "share", "precision", "kernels"]]
    for module in item.modules[:_PROFILE_LINES]:
        cells = [f"{module.ms:.3f}", f"{module.ms / total:.1%}", " ".join(module.precisions)]
        lines.append([module.module or "-", *cells, " ".join(module.ops)])
    return TextTable(lines[0], lines[1:], [False, True, True, False, False])


def _result_text(item: Measurement) -> str:
    if item.failures:
        return f"FAIL: {'; '.join(item.failures)}"
    if item.is_reference:
        return "FP32 reference"
    return "pass" if item.accuracy_checked else "matches stored outputs; accuracy unchecked"
