"""What the plugin targets share: the covered regions of a graph become operators of a runtime."""

import tempfile
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.graph.files import file_bytes
from hvexport.graph.layers import layers
from hvexport.graph.shapes import dims
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.kernels.compiler import Kernels, compile_plans, plan
from hvexport.kernels.emit.instruction_sets import InstructionSet
from hvexport.kernels.link import link
from hvexport.kernels.match.builder import UnsupportedError
from hvexport.kernels.regions import find_regions, replace_regions
from hvexport.quantize.plan import Integers
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.backends.base import MODEL, ModelFile
from hvexport.runtime.backends.plugins import PLUGIN, SUFFIX
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME, open_session
from hvexport.runtime.backends.session import Session, SessionError
from hvexport.targets.base import Target, TuningConfig
from hvexport.targets.native.target import Native, own_instruction_set
from hvexport.targets.passes.qdq import insert_qdq

_NO_REGION = "any layer of this model, since its kernels need fixed sizes"


class PluginTarget(Target):
    """Its candidates join those of the runtime's own target, whose `name` it has."""

    suffix = SUFFIX
    cost_model = Native.cost_model
    precisions = Native.precisions
    is_optional = True

    @property
    def kernels(self) -> str:
        return Native.name

    def require_machine(self) -> None:
        Native().require_machine()

    def not_covered(self, model: ir.Model) -> str | None:
        return None if find_regions(model.clone()) else _NO_REGION

    def lower(
        self, model: ir.Model, config: TuningConfig, integers: Mapping[str, Integers]
    ) -> None:
        varying = {layer.key for layer in layers(model.graph) if dims(layer.input) is None}
        insert_qdq(model, {k: v for k, v in integers.items() if k not in varying}, signed=False)
        self.lower_for_runtime(model, {k: v for k, v in integers.items() if k in varying})
        tidy(model)

    @abstractmethod
    def lower_for_runtime(self, model: ir.Model, integers: Mapping[str, Integers]) -> None:
        """Gives the runtime's own INT8 kernels to layers that no region can take."""

    def open_for_accuracy(
        self, model: TemporaryModel, threads: int | None, settings: Mapping[str, Any]
    ) -> Session:
        """Only accuracy is tuned, so every plugin uses the host that needs no C++ compiler."""
        with tempfile.TemporaryDirectory(dir=model.path.parent.parent) as folder:
            written = write_custom_operators(model, [own_instruction_set()], Path(folder, "model"))
            files = [ModelFile(role, path) for path, role in written.items()]
            return open_session(REFERENCE_RUNTIME, files, threads=threads, timed=False)


def fuse_regions(
    model: ir.Model, instruction_sets: Sequence[InstructionSet], domain: str, exact: bool
) -> Kernels:
    """Compiles the model's regions, and puts an operator of this domain in the place of each."""
    regions, plans = [], []
    for region in find_regions(model):
        with suppress(UnsupportedError):  # such as one whose activations are too large
            plans.append(plan(region.as_model(model), exact))
            regions.append(region)
    if not regions:
        raise SessionError(f"the plugin does not cover {_NO_REGION}")
    kernels = compile_plans(plans, instruction_sets)
    weights = [own.weights.as_array() for own in plans]
    replace_regions(model, regions, kernels.names, weights, domain)
    return kernels


def write_custom_operators(
    lowered: TemporaryModel,
    instruction_sets: Sequence[InstructionSet],
    stem: Path,
    exact: bool = False,
) -> dict[Path, str]:
    """Writes an ONNX file, and ONNX Runtime's library for each architecture."""
    kernels = fuse_regions(model := lowered.load(), instruction_sets, "hvexport", exact)
    (file := Path(f"{stem}.onnx")).write_bytes(file_bytes(model))
    files = {file: MODEL}
    for architecture, objects in kernels.objects.items():
        library = Path(f"{stem}.{architecture}.so")
        link(objects, ("onnxruntime.c", "region.c"), architecture, library)
        files[library] = f"{PLUGIN} {architecture}"
    return files
