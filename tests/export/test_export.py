"""What `export_onnx` and `hvexport onnx` write, and what they refuse."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import CPU, After, assert_matches, exported, op_types
from torch import nn
from typer.testing import CliRunner

from hvexport import InputError, export_onnx
from hvexport.capture.trace import capture
from hvexport.cli import app
from hvexport.export.portable import make_portable
from hvexport.options.model import ModelOptions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.sources.source import open_source


def classifier():
    layers = [nn.BatchNorm2d(4), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout()]
    return After(nn.Sequential(*layers, nn.Linear(16, 2)))


class Pair(nn.Module):
    def forward(self, left, right):
        total = left + right
        return {"sum": total, "again": total, "parts": [-left, right.mean((2, 3))]}


def test_the_command_writes_one_plain_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("names.txt").write_text("cat\ndog\n")
    options = ["--size", "8x12", "--untrained", "--labels", "names.txt", "--mean", "0.5", "--json"]
    result = CliRunner().invoke(app, ["onnx", f"{__file__}:classifier", *options])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["path"] == "test_export-classifier-untrained.onnx"
    assert set(report["graph"]["errors"]) == set(CPU)
    assert len(list(tmp_path.iterdir())) == 2

    model = onnx.load(report["path"])
    onnx.checker.check_model(model, full_check=True)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata["hvexport.weights"] == "untrained"
    assert json.loads(metadata["hvexport.labels"]) == ["cat", "dog"]
    assert json.loads(metadata["hvexport.preprocessing"])["mean"] == [0.5] * 3
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 20)]
    content = Path(report["path"]).read_bytes()
    assert str(Path(__file__).parent).encode() not in content
    assert b"hvexport.line" not in content


def test_nodes_and_weights_keep_their_pytorch_names():
    with open_source(classifier(), ModelOptions(size=(8, 8))) as source:
        graph = capture(source).model.graph
    assert {"conv.weight", "tail.0.running_var", "tail.5.weight"} <= set(graph.initializers)
    assert [node.name.rpartition("_")[0] for node in graph] == [
        *("conv/Conv", "tail.0/BatchNormalization", "tail.1/Gelu", "tail.2/AveragePool"),
        *("tail.3/Reshape", "tail.5/MatMul", "tail.5/Add"),
    ]


def test_the_plain_graph_has_no_speed_rewrite():
    module = After(nn.Sequential(nn.ReLU(), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)))
    with open_source(module, ModelOptions(size=(8, 8))) as source:
        portable = make_portable(source)
    plain, rewritten = (
        [node.op_type for node in model.graph] for model in (portable.unoptimized(), portable.model)
    )
    assert "BatchNormalization" in plain and "BatchNormalization" not in rewritten


@pytest.mark.parametrize("opset", [18, 19, 21, 23])
def test_the_opset_is_honoured(opset):
    module = classifier()
    content = exported(module, 8, opset=opset)
    onnx.checker.check_model(content, full_check=True)
    assert onnx.load_from_string(content).opset_import[0].version == opset
    assert_matches(content, module, (1, 3, 8, 8))


def test_several_inputs_and_outputs(tmp_path):
    result = export_onnx(Pair(), tmp_path / "m.onnx", size=4, batch="dynamic")
    assert list(result.inputs) == ["left", "right"]
    assert list(result.outputs) == ["sum", "again", "parts_0", "parts_1"]


@pytest.mark.parametrize("target", [*CPU, "tensorrt"])
def test_a_file_for_one_target(target):
    module = classifier()
    content = exported(module, 8, target=target)
    x = torch.randn(1, 3, 8, 8)
    (got,) = open_session(target if target in CPU else CPU[0], content).infer([x.numpy()])
    assert relative_error(got, module.eval()(x).detach().numpy()) < 1e-5


def test_uint8_frames(tmp_path):
    module = classifier().eval()
    result = export_onnx(
        module, tmp_path / "m.onnx", size=(8, 12), batch="dynamic", uint8_input=True
    )
    frames = np.random.default_rng(0).integers(0, 256, (3, 8, 12, 3), np.uint8)
    expected = module(torch.tensor(result.preprocessing.normalise(frames))).detach().numpy()
    for target in CPU:
        assert relative_error(open_session(target, result.path).infer([frames])[0], expected) < 1e-5
    assert build_engine(result.path)


def test_an_onnx_file_is_made_portable(tmp_path):
    def tail(x):
        x = F.avg_pool2d(F.group_norm(x, 1), 3, 2, 1, ceil_mode=True)
        x = F.interpolate(F.max_pool2d(x, 2, 1, dilation=2), scale_factor=1.5)
        return F.adaptive_avg_pool2d(x.tanh(), 1).squeeze()

    module, stock = After(tail).eval(), tmp_path / "stock.onnx"
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}}
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(
            module, (torch.ones(2, 3, 12, 12),), stock, dynamo=False, opset_version=13, **axes
        )
    content = exported(stock, None, batch="dynamic")
    assert not {"Resize", "InstanceNormalization"} & set(op_types(content))
    assert_matches(content, module, (1, 3, 12, 12), (3, 3, 12, 12))
    with pytest.raises(InputError, match="is the model itself"):
        export_onnx(stock, stock)


def test_files_that_are_not_ours_are_safe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"must end in \.onnx"):
        export_onnx(classifier(), "weights.pth", size=8)
    Path("After.onnx").write_bytes(b"theirs")
    with pytest.raises(InputError, match="did not write it"):
        export_onnx(classifier(), size=8)
    Path("After.onnx").unlink()
    assert export_onnx(classifier(), size=8).path == export_onnx(classifier(), size=8).path


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(InputError, match="did you mean weights"):
        export_onnx("mixformer-b0", weight="a.pth")
