"""The native target: the graph, compiled to a shared library by `hvexport.kernels`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.graph.statistics import GraphStatistics
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.kernels.compiler import compile_model, plan
from hvexport.kernels.emit.instruction_sets import INSTRUCTION_SETS, InstructionSet
from hvexport.kernels.match.builder import UnsupportedError
from hvexport.options.build import BuildOptions
from hvexport.quantize.assignment import CostModel
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.plan import Integers
from hvexport.quantize.points import QuantizationPoint
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.base import WEIGHTS, ModelFile, with_role
from hvexport.runtime.backends.native.backend import require_instruction_set
from hvexport.runtime.backends.native.files import read_description, this_architecture
from hvexport.runtime.backends.registry import find_backend, open_session
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.targets.base import Compiled, Target, TuningConfig
from hvexport.targets.passes.qdq import insert_qdq


def _saving(point: QuantizationPoint, encoding: Encoding) -> float:
    # The quantizer and any equalization are part of the previous kernel, and cost next to nothing.
    return 0.005 * point.macs + 0.04 * point.weights


class Native(Target):
    name = "native"
    cost_model = CostModel(_saving, depthwise=False, sums_fours=True)
    precisions = ("fp32", "int8")
    is_optional = True

    def require_machine(self) -> None:
        find_backend(self.name).require()
        require_instruction_set()

    def not_covered(self, model: ir.Model) -> str | None:
        try:
            plan(model.clone())
        except UnsupportedError as error:
            return str(error)
        return None

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        insert_qdq(model, integers, signed=False)
        tidy(model)

    def compile(
        self, model: TemporaryModel, precision: str, stem: Path, options: BuildOptions
    ) -> Compiled:
        chosen = instruction_sets_for(options)
        return Compiled(_compile(model, chosen, stem, options.exact_activations))

    def open_for_accuracy(
        self, model: TemporaryModel, threads: int | None, settings: Mapping[str, Any]
    ) -> Session:
        with tempfile.TemporaryDirectory(dir=model.path.parent.parent) as folder:
            compiled = _compile(model, [own_instruction_set()], Path(folder, "model"))
            files = [ModelFile(role, path) for path, role in compiled.items()]
            return open_session(self.name, files, threads=threads, timed=False)

    def statistics(self, files: Sequence[ModelFile]) -> GraphStatistics:
        """Counts fused operators and copies. Every tensor is a matrix."""
        operators = read_description(Path(str(with_role(files, WEIGHTS)[0])))["operators"]
        return GraphStatistics(len(operators), sum(op["type"] == "Copy" for op in operators), 2)


def instruction_sets_for(options: BuildOptions) -> list[InstructionSet]:
    """This machine's architecture is always among them, since it validates the result."""
    architectures = dict.fromkeys([*options.cpu, this_architecture()])
    return [isa for name in architectures for isa in INSTRUCTION_SETS if isa.architecture == name]


def own_instruction_set() -> InstructionSet:
    return next(isa for isa in INSTRUCTION_SETS if isa.name == require_instruction_set())


def _compile(
    model: TemporaryModel,
    instruction_sets: Sequence[InstructionSet],
    stem: Path,
    exact: bool = False,
) -> dict[Path, str]:
    try:
        return compile_model(model.load(), instruction_sets, stem, exact)
    except UnsupportedError as error:
        raise SessionError(f"native does not cover {error}") from error
