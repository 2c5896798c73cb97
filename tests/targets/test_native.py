"""The native target through every command, and the rule for running machine code."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import hybrids
import numpy as np
import pytest
import torch
from compiling import linux_only
from torch import nn

import hvexport
from hvexport import InputError
from hvexport.runtime.backends.native import library
from hvexport.runtime.backends.native.files import ARCHITECTURES, library_role
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.tasks.output_error import relative_error

pytestmark = [linux_only, pytest.mark.usefixtures("brief_benchmarks")]
UNTUNED = {"onnxruntime/fp32": {}, "onnxruntime/int8": {}}


@pytest.fixture(scope="module")
def built(colour_images, tmp_path_factory, brief_benchmarks):
    """A bundle in which native is recorded as the fastest, whatever the timings were."""
    folder = tmp_path_factory.mktemp("native") / "bundle"
    options = {"targets": ["onnxruntime", "native"], "cpu": ARCHITECTURES, "batch": "dynamic"}
    hvexport.build(
        hybrids.trained(), folder, precision="int8", tuning=UNTUNED, **options, **colour_images
    )
    with Bundle(folder).editing() as manifest:
        manifest.selected["native"].latency_ms = 1e-3
    return folder


@pytest.fixture
def image(colour_images):
    return colour_images["val"] / "red/0.png"


@pytest.fixture
def as_another_user(monkeypatch, tmp_path):
    monkeypatch.setenv("HVEXPORT_CACHE", str(tmp_path / "their-cache"))


def test_both_precisions_give_pytorchs_outputs_at_any_batch(built, image):
    model = hvexport.load(built)
    assert model.candidate.key == "native/int8" and model.candidate.int8_share > 0.5
    assert set(map(library_role, ARCHITECTURES)) < set(model.candidate.roles)
    x = model.preprocess(image) * np.float32([1, 0.5, -1]).reshape(3, 1, 1, 1)
    expected = hybrids.trained()(torch.from_numpy(x)).detach().numpy()
    assert 1e-5 < relative_error(model(x), expected) < 0.1
    assert relative_error(hvexport.load(built, candidate="fp32")(x), expected) < 1e-5


def test_the_commands_take_it_as_any_other_target(built, colour_images, image, tmp_path):
    verified = hvexport.verify(built, colour_images["val"], targets=["native"])
    assert verified.passed and len(verified.candidates) == 2
    assert hvexport.predict(built, image).predictions[0].classes[0].label == "red"
    result = hvexport.bench(built, targets=["native"], seconds=0, output=tmp_path / "bench.json")
    int8 = next(item for item in result.measurements if item.key == "native/int8")
    assert {"stem.0", "mlp.1"} <= {row.module for row in int8.modules}
    assert "int8" in int8.time_by_precision
    assert "native/int8" in hvexport.write_report([built], tmp_path / "report.md").read_text()
    assert next(row for row in hvexport.doctor().backends if row.target == "native").builds


def test_someone_elses_machine_code_runs_only_on_request(
    built, image, as_another_user, monkeypatch, caplog
):
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "hvexport"):
        patch.setattr(library, "_load", lambda content: pytest.fail("the library was loaded"))
        assert hvexport.load(built).candidate.target == "onnxruntime"
        assert len(caplog.messages) == 1 and "--trust" in caplog.messages[0]
        assert hvexport.predict(built, image).candidate == "onnxruntime/int8"
        assert "--trust" in hvexport.verify(built).skipped["native"]
        assert "--trust" in hvexport.bench(built, seconds=0).skipped["native"]
    for asked in ({"trust": True}, {"target": "native"}):
        assert hvexport.load(built, **asked).candidate.target == "native"
    assert not hvexport.verify(built, trust=True).skipped


def test_changed_weights_are_not_trusted_even_with_a_matching_manifest(built, tmp_path):
    copy = shutil.copytree(built, tmp_path / "copy")
    assert hvexport.load(copy).candidate.target == "native"
    with (bundle := Bundle(copy)).editing():
        bundle.add_file("native/int8.weights", b"other offsets")
    assert hvexport.load(copy).candidate.key == "native/fp32"


def test_a_changed_library_is_never_loaded(built, tmp_path):
    copy = shutil.copytree(built, tmp_path / "copy")
    for file in copy.glob("native/*.so"):
        file.write_bytes(file.read_bytes() + b"\0")
    with pytest.raises(InputError, match="hash mismatch"):
        hvexport.load(copy, trust=True)


def test_its_own_bench_pyz_runs_it_with_numpy_alone(built, as_another_user, tmp_path, monkeypatch):
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-S", built / "bench.pyz", "--seconds=0", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result["fastest"]) == ["native"] and list(result["skipped"]) == ["onnxruntime"]


def test_a_cpu_without_kernels_falls_to_the_next_target(built, monkeypatch):
    monkeypatch.setenv("HVEXPORT_INSTRUCTION_SET", "none")
    assert hvexport.load(built).candidate.target == "onnxruntime"
    with pytest.raises(InputError, match="no kernels for this CPU"):
        hvexport.load(built, target="native")


class Cumulative(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


def test_a_graph_that_is_not_covered_leaves_it_out_unless_it_was_named(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), Cumulative()).eval()
    cause = "native does not cover CumSum in module 1"
    for asked in ({"targets": "native"}, {"cpu": "aarch64"}):
        with pytest.raises(InputError, match=cause):
            hvexport.build(model, tmp_path / "bundle", size=8, **asked)
    manifest = hvexport.build(model, tmp_path / "bundle", size=8, precision="fp32").manifest
    assert manifest.targets == ["onnxruntime", "openvino"]
    assert any(note.startswith(cause) for note in manifest.notes)


def test_uint8_frames_and_a_rebuild_at_the_same_path(colour_images, image, tmp_path):
    for gain in (1.0, 2.0):
        source = hybrids.trained(gain)
        options = {"targets": "native", "uint8_input": True, "precision": "fp32", **colour_images}
        model = hvexport.load(hvexport.build(source, tmp_path / "bundle", **options))
        frames = model.preprocess(image)
        expected = source(torch.from_numpy(model.preprocessing.normalise(frames))).detach().numpy()
        assert frames.dtype == np.uint8 and relative_error(model(frames), expected) < 1e-5
