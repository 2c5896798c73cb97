"""Small bundles made straight from ONNX text, for testing what reads bundles."""

import numpy as np
import onnx
import openvino as ov
from PIL import Image

from hvexport.build.staging import stage_bundle
from hvexport.runtime.backends.base import ENGINE, MODEL, WEIGHTS
from hvexport.runtime.bench.timing import summarize
from hvexport.runtime.bundle.manifest import (
    Candidate,
    LayerRecord,
    Manifest,
    ReferenceRow,
    RewriteRecord,
    RewriteReport,
    Selection,
    SourceRecord,
)
from hvexport.runtime.machine import this_machine
from hvexport.runtime.tasks.classification import Classification
from hvexport.runtime.tasks.comparison import Accuracy
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tasks.registry import no_metrics, task_record
from hvexport.runtime.tensor_spec import TensorSpec

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}
PREPROCESSING = Preprocessing((8, 8), (0.0,) * 3, (1.0,) * 3, crop=1.0)


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    for index, node in enumerate(model.graph.node):
        node.name = f"blocks.{index}/{node.op_type}_{index}"
    return model.SerializeToString()


def colour_model(batch=1, gain=1.0, frames=False):
    """Scores each channel by its mean. Any `gain` but 1 is an error of `gain - 1`."""
    image = f"uint8[{batch},8,8,3] x" if frames else f"float[{batch},3,8,8] x"
    start = "f = Cast<to=1>(x) \n a = Transpose<perm=[0,3,1,2]>(f)" if frames else "a = Relu(x)"
    return graph(
        f"({image}) => (float[{batch},3] logits) {{ {start} \n b = GlobalAveragePool(a) \n"
        "c = Flatten(b) \n logits = MatMul(c, w) }",
        w=np.eye(3, dtype=np.float32) * np.float32(gain * 4 / (255 if frames else 1)),
    )


def colour_scores(x):
    return 4 * x.mean((2, 3))


def write_images(folder, each):
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            Image.new("RGB", (12, 10), tuple(c + index for c in colour)).save(
                folder / name / f"{index}.png"
            )
    return folder


def candidate(name, target, precision, *files, ms=1.0, error=1e-6, **more):
    latency = summarize([[ms, ms * 1.01]] * 6) if ms else None
    accuracy = Accuracy(error, 100, metrics=no_metrics() | {"agreement": 1.0})
    roles = [{"bin": WEIGHTS, "engine": ENGINE}.get(f.rpartition(".")[2], MODEL) for f in files]
    return Candidate(
        name, target, precision, [*files], roles=roles, accuracy=accuracy, latency=latency, **more
    )


def manifest_for(candidates, batch=1, frames=False, name="colours", trained=True):
    image = ((batch, 8, 8, 3), "uint8") if frames else ((batch, 3, 8, 8), "float32")
    return Manifest(
        SourceRecord(name, trained, "0" * 64),
        [TensorSpec("x", *image)],
        [TensorSpec("logits", (batch, 3))],
        this_machine(),
        preprocessing=PREPROCESSING,
        labels=list(COLOURS),
        task_record=task_record(Classification(("logits",), 3)),
        reference=ReferenceRow(
            size_bytes=36, latency=summarize([[4.0]] * 6), metrics={"top1": 1.0}
        ),
        rewrites=RewriteReport([RewriteRecord("fold", "folded a scale", 2)], 9, 4, 3, 0),
        candidates=candidates,
        selected={
            item.target: Selection(item.name, this_machine())
            for item in candidates
            if item.rejected is None and item.latency
        },
    )


def stored_samples(batch=1, frames=False):
    size = (batch if isinstance(batch, int) else 2, 8, 8, 3)
    pixels = [np.random.RandomState(seed).randint(0, 256, size, np.uint8) for seed in (0, 1)]
    floats = [PREPROCESSING.normalise(p) for p in pixels]
    return [
        ({"x": p if frames else x}, {"logits": colour_scores(x)})
        for p, x in zip(pixels, floats, strict=True)
    ]


def write_bundle(folder, batch=1, frames=False, gain=1.02, edit=None, **source):
    """FP32 on both CPU targets, and a selected ONNX Runtime "INT8" that is `gain` times off."""
    layers = [LayerRecord("stem", "fp32", 0.03), LayerRecord("head", "int8", 0.01)]
    int8 = {"ms": 0.5, "error": 0.02, "stored_error": 0.02, "int8_share": 0.9, "layers": layers}
    candidates = [
        candidate("fp32", "onnxruntime", "fp32", "model.onnx"),
        candidate("int8", "onnxruntime", "int8", "onnxruntime/int8.onnx", **int8),
        candidate("fp32", "openvino", "fp32", "openvino/fp32.xml", "openvino/fp32.bin"),
        candidate("bf16", "openvino", "bf16", rejected="slower"),
    ]
    manifest = manifest_for(candidates, batch, frames, **source)
    with stage_bundle(folder) as staging:
        model = colour_model(batch, frames=frames)
        staging.path("model.onnx").write_bytes(model)
        staging.path("onnxruntime/int8.onnx").write_bytes(colour_model(batch, gain, frames))
        ir = ov.Core().read_model(model)
        ov.save_model(ir, staging.path("openvino/fp32.xml"), compress_to_fp16=False)
        if edit:
            edit(manifest, staging)
        staging.publish(manifest, stored_samples(batch, frames))
    return folder
