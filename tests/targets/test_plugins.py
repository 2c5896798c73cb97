"""`build --plugins`: in the stock runtimes, through each command, and on another user's machine."""

import logging
import shutil
import subprocess
import sys

import hybrids
import numpy as np
import pytest
import torch
from compiling import linux_only
from torch import nn

import hvexport
from hvexport import InputError
from hvexport.runtime.backends.native.files import ARCHITECTURES, this_architecture
from hvexport.runtime.backends.openvino import extension
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.tasks.output_error import relative_error

pytestmark = [linux_only, pytest.mark.usefixtures("brief_benchmarks")]
RUNTIMES = ["onnxruntime", "openvino"]
UNTUNED = {f"{target}/{precision}": {} for target in RUNTIMES for precision in ("fp32", "int8")}
STOCK_PROGRAMS = {
    "onnxruntime": """
import onnxruntime as ort
options = ort.SessionOptions()
options.register_custom_ops_library(library)
session = ort.InferenceSession("int8-plugin.onnx", options)
y = session.run(None, {session.get_inputs()[0].name: x})[0]
""",
    "openvino": """
import openvino as ov
core = ov.Core()
core.add_extension(library)
y = core.compile_model("int8-plugin.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]
""",
}


class WithHead(nn.Module):
    """The compiler has no kernel for the sort."""

    def __init__(self):
        super().__init__()
        self.body = hybrids.trained()

    def forward(self, x):
        scores = self.body(x)
        return scores + 0.01 * scores.sort(1).values[:, :1]


@pytest.fixture(scope="module")
def built(colour_images, tmp_path_factory, brief_benchmarks):
    """A bundle in which the INT8 plugins are selected, whatever the timings were."""
    folder = tmp_path_factory.mktemp("plugins") / "bundle"
    options = {"targets": RUNTIMES, "cpu": ARCHITECTURES, "batch": "dynamic", "tuning": UNTUNED}
    hvexport.build(WithHead(), folder, precision="int8", plugins=True, **options, **colour_images)
    with Bundle(folder).editing() as manifest:
        for selection in manifest.selected.values():
            selection.candidate = "int8-plugin"
    return folder


@pytest.fixture
def x(built, colour_images):
    model = hvexport.load(built, "onnxruntime", candidate="fp32")
    image = model.preprocess(colour_images["val"] / "red/0.png")
    return image * np.float32([1, 0.5, -1]).reshape(3, 1, 1, 1)


@pytest.mark.parametrize("target", RUNTIMES)
def test_plugins_join_the_stock_candidates_and_give_pytorchs_outputs(built, x, target):
    model, expected = hvexport.load(built, target), WithHead()(torch.from_numpy(x)).detach().numpy()
    names = {item.name for item in model.manifest.kept if item.target == target}
    assert names == {"fp32", "int8", "fp32-plugin", "int8-plugin"}
    assert model.candidate.name == "int8-plugin" and model.candidate.int8_share > 0.5
    assert 1e-5 < relative_error(model(x), expected) < 0.1
    assert relative_error(hvexport.load(built, target, candidate="fp32-plugin")(x), expected) < 1e-5
    assert {role.split()[-1] for role in model.candidate.roles} >= set(ARCHITECTURES)


@pytest.mark.parametrize("target", RUNTIMES)
def test_the_stock_runtime_loads_it_with_one_call(built, x, target, tmp_path):
    np.save(tmp_path / "x.npy", x)
    start = "import sys, numpy as np; x, library = np.load(sys.argv[1]), sys.argv[2]"
    end = "assert 'hvexport' not in sys.modules; np.save(sys.argv[1], y)"
    library = built / target / f"int8-plugin.{this_architecture()}.so"
    program = start + STOCK_PROGRAMS[target] + end
    command = [sys.executable, "-c", program, tmp_path / "x.npy", library]
    subprocess.run(command, cwd=built / target, check=True)
    assert relative_error(np.load(tmp_path / "x.npy"), hvexport.load(built, target)(x)) < 1e-6


@pytest.mark.parametrize("target", RUNTIMES)
def test_someone_elses_plugin_runs_only_if_trusted(built, target, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("HVEXPORT_CACHE", str(tmp_path))
    with caplog.at_level(logging.WARNING):
        assert "plugin" not in hvexport.load(built, target).candidate.name
    assert "machine code that you did not build" in caplog.text
    with pytest.raises(InputError, match="--trust"):
        hvexport.load(built, target, candidate="int8-plugin")
    verified = hvexport.verify(built, targets=[target])
    assert verified.passed and [item.name for item in verified.candidates] == ["fp32", "int8"]
    assert hvexport.load(built, target, trust=True).candidate.name == "int8-plugin"


def test_another_openvino_gets_the_stock_model_until_bench_rebuilds(built, x, tmp_path, caplog):
    copy = shutil.copytree(built, tmp_path / "bundle")
    with Bundle(copy).editing() as manifest:
        manifest.candidates = [c for c in manifest.candidates if c.key != "openvino/fp32-plugin"]
        for item in manifest.kept:
            item.roles = [role.replace(extension.VERSION, "2025.1.0") for role in item.roles]
    with caplog.at_level(logging.WARNING):
        assert "plugin" not in hvexport.load(copy, "openvino", trust=True).candidate.name
    assert "is for OpenVINO 2025.1.0" in caplog.text
    hvexport.bench(copy, targets=["openvino"], seconds=0, trust=True)
    rebuilt = hvexport.load(copy, "openvino", trust=True)
    assert rebuilt.candidate.name == "int8-plugin"
    assert np.array_equal(rebuilt(x), hvexport.load(built, "openvino")(x))


def test_without_a_compiler_openvino_keeps_its_stock_candidates(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    options = {"targets": "openvino", "precision": "fp32", "plugins": True, "tuning": UNTUNED}
    manifest = hvexport.build(hybrids.trained(), tmp_path / "b", size=32, **options).manifest
    assert [item.name for item in manifest.kept] == ["fp32"]
    assert any("needs a C++ compiler" in note for note in manifest.notes)


def test_plugins_need_a_runtime_to_load_them(tmp_path):
    with pytest.raises(InputError, match="--plugins is for onnxruntime and openvino"):
        hvexport.build(hybrids.trained(), tmp_path / "b", size=32, targets="native", plugins=True)
