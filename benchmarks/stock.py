"""What the stock tools make of a model, with their defaults and with an expert's settings."""

import contextlib
import io
import json
import logging
import warnings
from functools import partial
from pathlib import Path

import hvexport  # noqa: F401  (switches the tools' telemetry off)

# isort: split
import nncf
import numpy as np
import onnx
import onnxsim
import openvino as ov
import torch
from onnxruntime import quantization as ort_quantization

from hvexport.runtime.backends.openvino.session import HINT, precisions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.machine import this_machine
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.tasks.validation import compare

NO_REUSE = {"enable_mem_reuse": False}  # hvexport sets it, and so might an expert
_FIRST_IMAGES, _RANKING_BATCHES, _LAYERS_TO_RESTORE, _ERROR_GOAL = 8, 4, 12, 0.1
_TUNED, _SEVEN_BIT = "nncf-int8-tuned", "nncf-int8-7-bit"


def _nncf_parameters(seven_bit: bool):
    return nncf.AdvancedQuantizationParameters(
        smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=-1),
        overflow_fix=nncf.OverflowFix.ENABLE if seven_bit else nncf.OverflowFix.DISABLE,
    )


class _Reader(ort_quantization.CalibrationDataReader):
    def __init__(self, batches):
        self._batches = iter(batches)

    def get_next(self):
        return next(self._batches, None)


class _WithFlatOutputs(torch.nn.Module):
    def __init__(self, source):
        super().__init__()
        self.module, self._forward = source.traceable()

    def forward(self, x):
        return tuple(self._forward([x]).values())


class StockAccuracy:
    """Whether stock files meet a bundle's limits. The answers for this CPU are kept on disk."""

    def __init__(self, source, val, budget, folder: Path):
        self.source, self.val, self.budget, self._expected = source, val, budget, {}
        self.file = folder / f"accuracy-{'-'.join(this_machine().instruction_sets)}.json"
        self.known = json.loads(self.file.read_text()) if self.file.exists() else {}

    def passes(self, name: str, session) -> bool:
        if name not in self.known:
            # A file that is far off on a few images is not run on the rest.
            first = self._compare(session, self.val.shuffled()[:_FIRST_IMAGES])
            close = first.budget_used("int8", self.budget) < 2
            found = close and self._compare(session, self.val).result("int8", self.budget).passed
            self.known[name] = found
            self.file.write_text(json.dumps(self.known))
        return self.known[name]

    def _compare(self, session, samples):
        def run(feeds):
            return dict(zip(source.outputs, session.infer(list(feeds.values())), strict=True))

        source = self.source
        labels = source.task.read_labels(samples, source.labels) if source.trained else None
        settings = {"exact": {}, "with_metrics": source.trained, "labels": labels}
        found = compare(self._reference, {"": run}, samples, source.batch, source.task, **settings)
        return found[""]

    def _reference(self, feeds):
        key = hash(tuple(array.tobytes() for array in feeds.values()))
        if key not in self._expected:
            self._expected[key] = self.source.run(feeds)
        return self._expected[key]


class StockTools:
    """Each recipe writes one file into `folder`, where it is kept for the next run."""

    def __init__(self, source, batches: list[dict], folder: Path):
        self.source, self.batches, self.folder = source, batches, folder
        self.example = torch.from_numpy(next(iter(batches[0].values())))
        self.module = _WithFlatOutputs(source).eval()
        self.exported = str(folder / "export.onnx")
        has_vnni = any("vnni" in name for name in this_machine().instruction_sets)
        self.controlled = _TUNED if has_vnni else _SEVEN_BIT

    def sessions(self, threads: int):
        """The session of each way to run each file, by (runtime, name, whether it is true FP32)."""
        self.folder.mkdir(parents=True, exist_ok=True)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")
        recipes = self._recipes().items()
        return dict(pair for name, write in recipes for pair in self._open(name, write, threads))

    def with_accuracy_control(self, threads: int):
        """Like `sessions`. NNCF starts from the file `controlled`, and returns layers to float."""
        parameters = _nncf_parameters(seven_bit=self.controlled == _SEVEN_BIT)
        write = partial(self._accuracy_control, parameters)
        return dict(self._open("nncf-int8-accuracy-control.xml", write, threads))

    def _open(self, name: str, write, threads: int):
        file, is_float = self.folder / name, "int8" not in name
        if (failed := file.with_suffix(".failed")).exists():
            return
        try:
            if not file.exists():
                with contextlib.redirect_stdout(io.StringIO()):
                    write(str(file))
        except Exception as error:  # a tool that cannot convert the model is left out
            print(f"{name} failed: {str(error)[:100]!r}")
            failed.write_text(str(error))
            return
        ways = [("onnxruntime", "", None), ("onnxruntime", " without reuse", NO_REUSE)]
        ways *= file.suffix == ".onnx"
        if file.suffix == ".xml" or is_float:
            ways.append(("openvino", "", None))
            ways += [("openvino", " in bf16", {HINT: "bf16"})] * ("bf16" in precisions())
        for target, suffix, settings in ways:
            with contextlib.suppress(SessionError):
                session = open_session(target, file, threads=threads, settings=settings)
                session.infer([self.example.numpy()])
                yield (target, file.stem + suffix, is_float and "bf16" not in suffix), session

    def _recipes(self):
        transformer = partial(self._nncf, model_type=nncf.ModelType.TRANSFORMER)
        tuned, seven_bit = map(_nncf_parameters, (False, True))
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
            f"{_TUNED}.xml": partial(transformer, advanced_parameters=tuned),
            # Without VNNI, 8-bit weights can saturate and miss the budget.
            f"{_SEVEN_BIT}.xml": partial(transformer, advanced_parameters=seven_bit),
            "dynamic-int8-7-bit.onnx": partial(self._dynamic, per_channel=True, reduce_range=True),
        }

    @property
    def _dynamic_axes(self):
        options = self.source.options
        axes = {0: "batch"} if options.batch == "dynamic" else {}
        return axes | ({2: "height", 3: "width"} if options.dynamic_size else {})

    @property
    def _traced(self):
        """The exporters would take a batch of 1 for a constant."""
        return (torch.cat([self.example] * 2) if 0 in self._dynamic_axes else self.example,)

    @property
    def _dynamic_shapes(self):
        axes = self._dynamic_axes
        return (dict.fromkeys(axes, torch.export.Dim.AUTO),) if axes else None

    def _export(self, file):
        names = list(self.batches[0])
        export = partial(
            torch.onnx.export,
            *(self.module, self._traced, file),
            input_names=names,
            external_data=False,
            verbose=False,
        )
        try:
            export(dynamic_shapes=self._dynamic_shapes)
        except torch.onnx.OnnxExporterError:  # the older exporter takes some that this one refuses
            export(dynamo=False, dynamic_axes={names[0]: self._dynamic_axes})

    def _static(self, file, **options):
        ort_quantization.quantize_static(self.exported, file, _Reader(self.batches), **options)

    def _dynamic(self, file, **options):
        model = onnx.load(self.exported)
        model.graph.ClearField("value_info")
        ort_quantization.quantize_dynamic(model, file, ["MatMul"], **options)

    def _convert(self, file):
        shape = [-1 if n in self._dynamic_axes else own for n, own in enumerate(self.example.shape)]
        program = torch.export.export(
            self.module, self._traced, dynamic_shapes=self._dynamic_shapes
        )
        model = ov.convert_model(program, input=shape)
        ov.save_model(model, file, compress_to_fp16=False)

    def _nncf(self, file, **options):
        data = nncf.Dataset(self.batches)
        model = ov.Core().read_model(self.exported)
        model = nncf.quantize(model, data, subset_size=len(self.batches), **options)
        ov.save_model(model, file, compress_to_fp16=False)

    def _accuracy_control(self, parameters, file):
        """NNCF returns layers to float until the outputs are close to its own FP32 ones."""
        model = ov.Core().read_model(self.exported)
        exact = ov.compile_model(model, "CPU", {HINT: "f32"})
        examples = [(feeds, exact(feeds)[0]) for feeds in self.batches[: 4 * _RANKING_BATCHES]]

        def validate(compiled, items):
            scores = [1 - min(relative_error(compiled(x)[0], y), 1) for x, y in items]
            return float(np.mean(scores)), scores

        quantized = nncf.quantize_with_accuracy_control(
            model,
            nncf.Dataset(self.batches),
            nncf.Dataset(examples, lambda example: example[0]),
            validate,
            max_drop=_ERROR_GOAL,
            subset_size=len(self.batches),
            model_type=nncf.ModelType.TRANSFORMER,
            advanced_quantization_parameters=parameters,
            advanced_accuracy_restorer_parameters=nncf.AdvancedAccuracyRestorerParameters(
                max_num_iterations=_LAYERS_TO_RESTORE, ranking_subset_size=_RANKING_BATCHES
            ),
        )
        ov.save_model(quantized, file, compress_to_fp16=False)
