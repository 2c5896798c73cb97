import collections
import dataclasses
import json
import sys

import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn

from hvexport import InputError
from hvexport.options.model import ModelOptions
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.sources import onnx_file as source_onnx
from hvexport.sources.outputs import flatten_outputs
from hvexport.sources.source import open_source
from hvexport.sources.timm import imagenet_names

FACTORY = """
from torch import nn
{imports}

print("importing")

def make(classes=WIDTH):
    return nn.Sequential(nn.Conv2d(3, classes, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def broken():
    raise ValueError("first line\\nsecond line")

def number():
    return 3

class Fixed(nn.Linear):
    def __init__(self):
        super().__init__(3 * 32 * 32, 2)

    def forward(self, x):
        return super().forward(x.flatten(1))
"""


def opened(model, **options):
    with open_source(model, ModelOptions(**options)) as source:
        return source


def project(folder, width=4, imports="from parts import WIDTH"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "parts.py").write_text(f"WIDTH = {width}")
    (folder / "net.py").write_text(FACTORY.format(imports=imports))
    return folder / "net.py"


def test_factories_import_their_own_siblings_and_leave_no_trace(tmp_path, capsys):
    path = list(sys.path)
    first, second = (opened(f"{project(tmp_path / str(n), n)}:make") for n in (4, 5))
    assert (first.task.label_count, second.task.label_count, first.trained) == (4, 5, True)
    assert sys.path == path
    assert not {"parts", "net"} & set(sys.modules)
    assert capsys.readouterr().out == ""
    assert opened(f"{tmp_path}/4/net.py:make").weights_hash == first.weights_hash


@pytest.mark.parametrize("imports", ["from .parts import WIDTH", "from models.parts import WIDTH"])
def test_factories_in_a_package(imports, tmp_path, monkeypatch):
    file = project(tmp_path / "models", imports=imports)
    (tmp_path / "models/__init__.py").touch()
    assert opened(f"{file}:make", args=["classes=7"]).task.label_count == 7
    monkeypatch.chdir(tmp_path)
    assert opened("models.net:make").task.label_count == 4


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        ("", {}, "as FILE.py:NAME"),
        (":mak", {}, "did you mean make"),
        (":broken", {}, r"ValueError: first line second line \(at .*net.py:11\)"),
        (":number", {}, "returned int"),
        (":make", {"args": ["depth=1"]}, "unexpected keyword argument 'depth'"),
        (":make", {"features": True}, "reference and timm models"),
        (":make", {"labels": "cat,dog"}, "2 names for 4 classes"),
        (":make", {"mean": "0.5,0.5"}, "2 values for 3 channels"),
        (
            ":Fixed",
            {},
            r"input of 1x3x224x224: RuntimeError.*net.py:21\). It runs with --size 32x32",
        ),
    ],
)
def test_faults_in_a_factory_take_one_line(suffix, options, message, tmp_path):
    with pytest.raises(InputError, match=message) as refusal:
        opened(f"{project(tmp_path)}{suffix}", **options)
    assert "\n" not in str(refusal.value)


def test_a_module_is_left_exactly_as_it_was(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.Dropout()).half()
    model[2].eval()
    model.register_forward_hook(lambda module, *_: setattr(module, "cache", 1))
    tensors = model.state_dict(keep_vars=True)
    values = {name: tensor.clone() for name, tensor in tensors.items()}
    torch.save({name: tensor + 1 for name, tensor in values.items()}, tmp_path / "other.pth")
    options = ModelOptions(size=8, weights=tmp_path / "other.pth")
    with pytest.raises(KeyboardInterrupt), open_source(model, options) as source:
        assert not any(part.training for part in source.module.modules())
        assert torch.equal(source.module[0].bias, (values["0.bias"] + 1).float())
        raise KeyboardInterrupt
    assert [part.training for part in model.modules()] == [True, True, True, False]
    assert not hasattr(model, "cache")
    for name, tensor in model.state_dict(keep_vars=True).items():
        assert tensor is tensors[name]
        assert torch.equal(tensor, values[name])


class Pair(nn.Module):
    def forward(self, left, right, scale=2):
        return {"sum": left.mul_(scale) + right, "parts": [left, None, right]}


def test_several_inputs_and_outputs():
    with open_source(Pair(), ModelOptions(size=8, batch="dynamic")) as source:
        feeds = source.sample(3, batch=5, size=(4, 6))
        outputs = source.run(feeds)
    assert [(spec.name, spec.shape) for spec in source.inputs] == [
        ("left", (2, 3, 8, 8)),
        ("right", (2, 3, 8, 8)),
    ]
    assert tuple(outputs) == source.outputs == ("sum", "parts_0", "parts_2")
    assert outputs["sum"].shape == (5, 3, 4, 6)
    assert np.array_equal(outputs["sum"], 2 * feeds["left"] + feeds["right"])
    assert not np.array_equal(feeds["left"], feeds["right"])


def test_inputs_given_by_name_go_to_their_arguments():
    source = opened(Pair(), inputs=["right=4x1:int64", "left=4x6"])
    assert [(spec.name, spec.dtype) for spec in source.inputs] == [
        ("left", "float32"),
        ("right", "int64"),
    ]
    assert (source.options.batch, source.preprocessing) == (4, None)


def test_output_names():
    x = torch.zeros(1)
    point = collections.namedtuple("Point", "x y")(x, x)
    record = dataclasses.make_dataclass("Record", ["logits", "loss"])(x, None)
    names = [list(flatten_outputs(r)) for r in (x, (x, [x]), point, record, {0: x, "a.b": x})]
    assert names == [
        ["output"],
        ["output_0", "output_1_0"],
        ["x", "y"],
        ["logits"],
        ["output_0", "a_b"],
    ]


def test_preprocessing_follows_the_model_and_the_options():
    source = opened(nn.Conv2d(1, 2, 1), size="8x6", std=0.5, crop=1, interpolation="nearest")
    assert source.preprocessing == Preprocessing((8, 6), (0.449,), (0.5,), 1, "center", "nearest")


def test_nan_weights_are_refused():
    model = nn.Conv2d(3, 2, 1)
    model.bias.data[0] = torch.nan
    with pytest.raises(InputError, match="NaN or infinity in bias"):
        opened(model, size=4)


def test_untrained_timm_blocks_are_not_switched_off():
    args = {"depths": (1, 1, 1, 1), "dims": (16, 16, 16, 16)}
    with open_source(
        "timm:convnext_atto", ModelOptions(untrained=True, size=64, args=args)
    ) as source:
        before = source.run(source.sample(0))["output"]
        source.module.stages[1].blocks[0].conv_dw.weight.data.neg_()
        assert relative_error(source.run(source.sample(0))["output"], before) > 0.01
    assert (source.trained, source.labels) == (False, None)


def test_untrained_convnets_do_not_explode_on_bright_images():
    with open_source("timm:efficientnet_b2", ModelOptions(untrained=True, size=64)) as source:
        images = 2 * source.sample(1, batch=4)["input"]
        got = source.run({"input": images})["output"]
        exact = source.module.double()(torch.tensor(images).double()).detach().numpy()
    assert relative_error(got, exact) < 1e-5
    assert relative_error(got[0], got[1]) > 0.01


def test_timm_with_own_weights_as_classifier_and_backbone(tmp_path):
    name = "swin_tiny_patch4_window7_224"
    args = {"depths": (1, 1, 1, 1), "embed_dim": 8, "num_heads": (1, 1, 1, 1)}
    model = timm.create_model(name, num_classes=3, **args).eval()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "w.pth")
    classifier = opened(f"timm:{name}", weights=tmp_path / "w.pth", args=args)
    assert (classifier.task.label_count, classifier.trained, classifier.preprocessing.crop) == (
        3,
        True,
        0.9,
    )
    backbone = opened(f"timm:{name}", weights=tmp_path / "w.pth", args=args, features=True)
    feeds = backbone.sample(0)
    with torch.no_grad():
        maps = model.forward_intermediates(torch.tensor(feeds["input"]), intermediates_only=True)
    for got, expected in zip(backbone.run(feeds).values(), maps, strict=True):
        assert np.array_equal(got, expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "did you mean resnet18"),
        ("resnet18.nope", {}, "resnet18.a1_in1k"),
        ("resnet18", {"args": ["num_classes=5"]}, "would be random"),
    ],
)
def test_wrong_timm_requests(name, options, message):
    with pytest.raises(InputError, match=message):
        opened(f"timm:{name}", **options)


def test_imagenet_class_names():
    assert imagenet_names(1000)[:2] == ("tench", "goldfish")
    assert imagenet_names(5) is None


@pytest.mark.slow
def test_timm_hub_weights_come_with_their_settings():
    source = opened("timm:resnet18.a1_in1k")
    assert (source.trained, source.labels[1], source.preprocessing.crop) == (True, "goldfish", 0.95)


def onnx_file(folder, shape, metadata=()):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 20]>
        pool (float[{shape}] x) => (float[?, 3] y) {{
            pooled = GlobalAveragePool(x)
            y = Flatten(pooled)
        }}""")
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.save(model, folder / "pool.onnx")
    return folder / "pool.onnx"


def test_an_onnx_file_brings_its_metadata(tmp_path):
    stored = Preprocessing((8, 6), crop=1.0)
    metadata = {
        source_onnx.PREPROCESSING: json.dumps(stored.to_json()),
        source_onnx.LABELS: '["r", "g", "b"]',
        source_onnx.WEIGHTS: "untrained",
    }
    source = opened(onnx_file(tmp_path, "N, 3, H, W", metadata), batch=2)
    assert (source.preprocessing, source.labels, source.trained) == (stored, ("r", "g", "b"), False)
    feeds = source.sample(0)
    assert feeds["x"].shape == (2, 3, 8, 6)
    assert np.allclose(source.run(feeds)["y"], feeds["x"].mean((2, 3)), atol=1e-6)


@pytest.mark.parametrize("options", [{"batch": 2}, {"batch": "dynamic"}, {"size": 16}])
def test_an_onnx_file_keeps_its_fixed_axes(options, tmp_path):
    file = onnx_file(tmp_path, "4, 3, 8, 8")
    assert opened(file).options.batch == 4
    with pytest.raises(InputError, match="the file fixes x"):
        opened(file, **options)


@pytest.mark.parametrize("kept", [0, 40])
def test_a_truncated_onnx_file_is_refused(kept, tmp_path):
    file = onnx_file(tmp_path, "1, 3, 8, 8")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"pool\.onnx"):
        opened(file)
