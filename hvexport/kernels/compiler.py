"""From an ONNX graph to a shared library for each architecture, a weights file and a C header."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.kernels.emit.functions import Functions
from hvexport.kernels.emit.instruction_sets import InstructionSet
from hvexport.kernels.emit.module import Plan, emit_kernels
from hvexport.kernels.emit.tables import emit_tables
from hvexport.kernels.fuse import fuse
from hvexport.kernels.layout import Layout
from hvexport.kernels.link import HOST, link, object_code
from hvexport.kernels.match.graph import match
from hvexport.kernels.program import Port, Product, Program
from hvexport.kernels.schedule import Phase, schedule
from hvexport.kernels.weights import WeightsFile
from hvexport.runtime.backends.base import WEIGHTS
from hvexport.runtime.backends.native.files import HEADER, library_role


@dataclass(frozen=True)
class Kernels:
    """The machine code of some programs, which is not yet linked with a host."""

    names: list[str]
    """One for each program. No other program has it, so any plugins can share a process."""
    objects: dict[str, list[bytes]]
    """By architecture."""


def plan(model: ir.Model, exact_activations: bool = False) -> Plan:
    """Raises `UnsupportedError` if the graph is not covered."""
    program = match(model)
    fuse(program)
    phases = schedule(program)
    functions = Functions(fast=program.is_quantized and not exact_activations)
    weights = WeightsFile(_description(program, phases))
    return Plan(phases, Layout(program, phases), weights, functions)


def compile_plans(plans: Sequence[Plan], instruction_sets: Sequence[InstructionSet]) -> Kernels:
    """Also fills each plan's weights file."""
    if not any(own.layout.program.is_quantized for own in plans):
        # Those that differ only in their dot product give the same code, so keep the last of them.
        instruction_sets = list({(i.architecture, i.lanes): i for i in instruction_sets}.values())
    modules, compiling = [], []
    with ThreadPoolExecutor(1) as llvm:  # it compiles one module while Python emits the next
        for isa in instruction_sets:
            modules.append(emit_kernels(plans, isa))
            compiling.append(
                llvm.submit(object_code, modules[-1].text, isa.architecture, isa.features)
            )
    compiled = {module.isa: job.result() for module, job in zip(modules, compiling, strict=True)}
    content = [modules[0].text, modules[0].variants, *(own.weights.checksum() for own in plans)]
    digest = hashlib.sha256(repr(content).encode()).hexdigest()[:12]
    names = [f"FusedRegion{number}_{digest}" for number in range(len(plans))]
    objects = {}
    for architecture in dict.fromkeys(isa.architecture for isa in instruction_sets):
        own = [module for module in modules if module.isa.architecture == architecture]
        objects[architecture] = [
            *(compiled[module.isa] for module in own),
            object_code(emit_tables(plans, names, own), architecture),
        ]
    return Kernels(names, objects)


def compile_model(
    model: ir.Model,
    instruction_sets: Sequence[InstructionSet],
    stem: Path,
    exact_activations: bool = False,
) -> dict[Path, str]:
    """Writes the files, whose names start with `stem`, and returns the role of each."""
    whole, files = plan(model, exact_activations), {}
    for architecture, objects in compile_plans([whole], instruction_sets).objects.items():
        library = Path(f"{stem}.{architecture}.so")
        link(objects, ("model.c", "pool.c"), architecture, library)
        files[library] = library_role(architecture)
    whole.weights.write(weights_file := Path(f"{stem}.weights"))
    (header := Path(f"{stem}.h")).write_text(_header(whole.layout.program))
    return files | {weights_file: WEIGHTS, header: HEADER}


def _description(program: Program, phases: Sequence[Phase]) -> dict[str, Any]:
    operators = (op for phase in phases for task in phase for op in task.operators)
    return {
        "inputs": list(map(_port, program.inputs)),
        "outputs": list(map(_port, program.outputs)),
        "operators": [
            {
                "module": op.module,
                "type": type(op).__name__,
                "precision": "int8" if isinstance(op, Product) and op.scale is not None else "fp32",
            }
            for op in operators
        ],
    }


def _port(port: Port) -> dict[str, Any]:
    return {"name": port.name, "dtype": port.dtype, "shape": port.shape, "batched": port.batched}


def _header(program: Program) -> str:
    lines = []
    for side, ports in (("INPUT", program.inputs), ("OUTPUT", program.outputs)):
        lines.append(f"#define HVEXPORT_{side}S {len(ports)}")
        for index, port in enumerate(ports):
            lines.append(f"// {json.dumps(_port(port))}")  # JSON keeps any name inside the comment
            lines.append(f"#define HVEXPORT_{side}_{index}_VALUES {port.tensor.size}")
    return (HOST / "hvexport.h").read_text().replace("// TENSORS", "\n".join(lines))
