"""OpenVINO, tuned on its CPU plug-in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from hvexport.graph.drafts import Draft
from hvexport.quantize.encodings import Encoding
from hvexport.quantize.placement import Rules
from hvexport.quantize.plan import Integers
from hvexport.quantize.sites import Site
from hvexport.rewrites.layout import LayoutStyle
from hvexport.rewrites.simplify import tidy
from hvexport.runtime.sessions.base import refusals
from hvexport.runtime.sessions.openvino import HINT, core, precisions
from hvexport.targets.base import Form, Target
from hvexport.targets.forms import restructure
from hvexport.targets.forms.averages import (
    mean_by_matrix,
    pool_by_convolution,
    resample_by_matrices,
)
from hvexport.targets.forms.epilogues import finish_before_transposing, separate_transposes
from hvexport.targets.forms.maxima import max_pool_by_reduction
from hvexport.targets.forms.packing import pack_dot_products
from hvexport.targets.forms.qdq import insert_qdq
from hvexport.targets.forms.quantizers import gather_bytes, part_from_float_layers, quantize_early
from hvexport.targets.forms.views import chain_reshapes, overwrite_private_operands

_HINTS = {"fp16": "f16", "bf16": "bf16"}


def _saving(site: Site, encoding: Encoding) -> float:
    # A scale or shift joins the kernel before it, unless that is a norm.
    equalising = (0.1 if site.reads_norm else 0.02) * (encoding.strength > 0 or encoding.shifted)
    arithmetic = (0.008 if site.is_depthwise else 0.0026) * site.multiply_adds
    quantizing = 1000 + (0.02 + equalising) * site.input_size
    return arithmetic + 0.03 * site.weights - quantizing


class OpenVino(Target):
    name = "openvino"
    rules = Rules(_saving, {"SiLU": 0.12, "Gelu": 0.087, "hinge": 0.033, "hinges": 0.055})
    writable = ("fp32", "fp16", "bf16", "int8")

    def native(self) -> tuple[str, ...]:
        return tuple(precisions())

    def knobs(self, precision: str) -> dict[str, tuple[Any, ...]]:
        knobs: dict[str, tuple[Any, ...]] = {
            "pointwise": ("matmul", "attention", "conv"),
            "averages": ("matrix", "native"),
        }
        if precision == "int8":
            halves = [name for name in _HINTS if name in self.native()]
            knobs |= {"depthwise": (True, False), "floats": ("fp32", *halves)}
        return knobs

    def lower(self, model: ir.Model, form: Form, integers: Mapping[str, Integers]) -> None:
        if form["averages"] == "matrix":
            pool_by_convolution(model)
            resample_by_matrices(model)
            max_pool_by_reduction(model)
        restructure(model, LayoutStyle(form["pointwise"]))
        mean_by_matrix(model)
        finish_before_transposing(model)
        pack_dot_products(model, integers)
        insert_qdq(model, integers, signed=False)
        tidy(model)
        separate_transposes(model)
        for place_quantizers in (quantize_early, gather_bytes, part_from_float_layers):
            place_quantizers(model)
        chain_reshapes(model)
        overwrite_private_operands(model)

    def settings(self, precision: str, form: Form) -> dict[str, Any]:
        return {HINT: _HINTS.get(form.get("floats", precision), "f32")}

    def save(self, draft: Draft, precision: str, stem: Path) -> list[Path]:
        file = stem.with_suffix(".xml")
        with refusals("OpenVINO cannot read the model"):
            converted = core().read_model(draft.path)
            if precision == "int8":
                # As `convert_model` does. With Q/DQ left as read, an application's
                # PrePostProcessor folds it apart, and every layer then runs in float.
                apply_moc_transformations(converted, cf=False)
        try:
            ov.save_model(converted, file, compress_to_fp16=precision == "fp16")
        except RuntimeError as error:  # how it reports a full disk
            raise OSError(
                0, "OpenVINO cannot write the file; is the disk full?", str(file)
            ) from error
        return [file, stem.with_suffix(".bin")]
