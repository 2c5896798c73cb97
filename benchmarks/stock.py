"""What the stock tools make of a model, with their defaults and with an expert's settings."""

import contextlib
import io
import logging
import warnings
from functools import partial
from pathlib import Path

import hvexport  # noqa: F401  (switches the tools' telemetry off)

# isort: split
import nncf
import onnx
import onnxsim
import openvino as ov
import torch
from onnxruntime import quantization as ort_quantization

from hvexport.runtime.backends.openvino.session import HINT, precisions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError

NO_REUSE = {"enable_mem_reuse": False}  # hvexport sets it, and so might an expert


class _Reader(ort_quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


class StockTools:
    """Each recipe writes one file into `folder`, where it is kept for the next run."""

    def __init__(self, source, batches: list[dict], folder: Path):
        self.source, self.batches, self.folder = source, batches, folder
        self.example = torch.from_numpy(next(iter(batches[0].values())))
        self.exported = str(folder / "export.onnx")

    def sessions(self, threads: int):
        """(target, name, whether it is true FP32, session) for every way to run every file."""
        self.folder.mkdir(parents=True, exist_ok=True)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        for name, write in self._recipes().items():
            file, is_float = self.folder / name, "int8" not in name
            try:
                if not file.exists():
                    with contextlib.redirect_stdout(io.StringIO()):
                        write(str(file))
            except Exception as error:  # a tool that cannot convert the model is left out
                print(f"{name} failed: {str(error)[:100]!r}")
                continue
            ways = [("onnxruntime", "", None), ("onnxruntime", " without reuse", NO_REUSE)]
            ways *= file.suffix == ".onnx"
            if file.suffix == ".xml" or is_float:
                ways.append(("openvino", "", None))
                ways += [("openvino", " in bf16", {HINT: "bf16"})] * ("bf16" in precisions())
            for target, suffix, settings in ways:
                with contextlib.suppress(SessionError):
                    session = open_session(target, file, threads=threads, settings=settings)
                    session.infer([self.example.numpy()])
                    yield target, file.stem + suffix, is_float and "bf16" not in suffix, session

    def _recipes(self):
        transformer = partial(self._nncf, model_type=nncf.ModelType.TRANSFORMER)
        tuned, seven_bit = (
            nncf.AdvancedQuantizationParameters(
                smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1), overflow_fix=fix
            )
            for fix in (nncf.OverflowFix.DISABLE, nncf.OverflowFix.ENABLE)
        )
        return {
            "export.onnx": self._export,
            "onnxsim.onnx": lambda file: onnx.save(onnxsim.simplify(self.exported)[0], file),
            "static-int8.onnx": self._static,
            "static-int8-tuned.onnx": partial(
                self._static,
                per_channel=True,
                activation_type=ort_quantization.QuantType.QUInt8,
                op_types_to_quantize=["Conv", "Gemm", "MatMul"],
            ),
            "dynamic-int8.onnx": partial(self._dynamic, per_channel=True),
            "dynamic-int8-per-tensor.onnx": partial(self._dynamic, per_channel=False),
            "convert.xml": self._convert,
            "nncf-int8.xml": self._nncf,
            "nncf-int8-transformer.xml": transformer,
            "nncf-int8-tuned.xml": partial(transformer, advanced_parameters=tuned),
            # Without VNNI, 8-bit weights can saturate and miss the budget.
            "nncf-int8-7-bit.xml": partial(transformer, advanced_parameters=seven_bit),
            "dynamic-int8-7-bit.onnx": partial(self._dynamic, per_channel=True, reduce_range=True),
        }

    @property
    def _is_dynamic(self):
        return self.source.options.batch == "dynamic"

    def _export(self, file):
        example = torch.cat([self.example] * 2) if self._is_dynamic else self.example
        names = list(self.batches[0])
        export = partial(
            torch.onnx.export,
            *(self.source.module, (example,), file),
            input_names=names,
            external_data=False,
            verbose=False,
        )
        try:
            export(dynamic_shapes=({0: "batch"},) if self._is_dynamic else None)
        except torch.onnx.OnnxExporterError:  # the older exporter takes some that this one refuses
            export(dynamo=False, dynamic_axes={names[0]: [0]} if self._is_dynamic else None)

    def _static(self, file, **options):
        ort_quantization.quantize_static(self.exported, file, _Reader(self.batches), **options)

    def _dynamic(self, file, **options):
        model = onnx.load(self.exported)
        model.graph.ClearField("value_info")
        ort_quantization.quantize_dynamic(model, file, ["MatMul"], **options)

    def _convert(self, file):
        shape = [-1 if self._is_dynamic else len(self.example), *self.example.shape[1:]]
        model = ov.convert_model(self.source.module, example_input=self.example, input=shape)
        ov.save_model(model, file, compress_to_fp16=False)

    def _nncf(self, file, **options):
        data = nncf.Dataset(self.batches)
        model = ov.Core().read_model(self.exported)
        model = nncf.quantize(model, data, subset_size=len(self.batches), **options)
        ov.save_model(model, file, compress_to_fp16=False)
