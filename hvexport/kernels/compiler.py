"""From an ONNX graph to a shared library for each architecture, a weights file and a C header."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.kernels.emit.functions import Functions
from hvexport.kernels.emit.instruction_sets import InstructionSet
from hvexport.kernels.emit.module import emit_kernels, emit_tables
from hvexport.kernels.fuse import fuse
from hvexport.kernels.layout import Layout
from hvexport.kernels.link import HOST, link, object_code
from hvexport.kernels.match.graph import match
from hvexport.kernels.program import Port, Product, Program
from hvexport.kernels.schedule import Phase, schedule
from hvexport.kernels.weights import WeightsFile
from hvexport.runtime.backends.base import WEIGHTS
from hvexport.runtime.backends.native.files import HEADER, library_role


def plan(model: ir.Model) -> tuple[list[Phase], Layout]:
    """Raises `UnsupportedError` if the graph is not covered."""
    program = match(model)
    fuse(program)
    phases = schedule(program)
    return phases, Layout(program, phases)


def compile_model(
    model: ir.Model,
    instruction_sets: Sequence[InstructionSet],
    stem: Path,
    exact_activations: bool = False,
) -> dict[Path, str]:
    """Writes the files, whose names start with `stem`, and returns the role of each."""
    phases, layout = plan(model)
    weights = WeightsFile(_description(layout.program, phases))
    if not layout.program.is_quantized:
        # Those that differ only in their dot product give the same code, so keep the last of them.
        instruction_sets = list({(i.architecture, i.lanes): i for i in instruction_sets}.values())
    functions = Functions(fast=layout.program.is_quantized and not exact_activations)
    modules = [emit_kernels(phases, layout, isa, weights, functions) for isa in instruction_sets]
    files = {}
    for architecture in dict.fromkeys(isa.architecture for isa in instruction_sets):
        own = [module for module in modules if module.isa.architecture == architecture]
        objects = [object_code(module.text, architecture, module.isa.features) for module in own]
        objects.append(object_code(emit_tables(phases, layout, own, weights), architecture))
        library = Path(f"{stem}.{architecture}.so")
        link(objects, architecture, library)
        files[library] = library_role(architecture)
    weights.write(weights_file := Path(f"{stem}.weights"))
    (header := Path(f"{stem}.h")).write_text(_header(layout.program))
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
