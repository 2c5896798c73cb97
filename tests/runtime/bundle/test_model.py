from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from tiny_bundles import (
    candidate,
    colour_scores,
    graph,
    manifest_for,
    write_bundle,
    write_images,
)
from typer.testing import CliRunner

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.build.staging import stage_bundle
from hvexport.cli import app
from hvexport.runtime.tensor_spec import TensorSpec

X = np.random.default_rng(0).random((5, 3, 8, 8), np.float32)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("photos"), 13)


@pytest.mark.parametrize("batch", [1, 2, "batch"])
def test_load_takes_any_number_of_images(tmp_path, batch):
    model = hvexport.load(write_bundle(tmp_path, batch), target="openvino", threads=1)
    for x in (X[:1], X[:1], X, X[:2], X[2:4], X[:2].astype(np.float64)):
        np.testing.assert_allclose(model(x), colour_scores(x), rtol=1e-5)


def test_load_takes_the_selected_candidate_of_the_fastest_target(tmp_path):
    write_bundle(tmp_path)
    assert hvexport.load(tmp_path).candidate.key == "onnxruntime/int8"
    assert hvexport.load(tmp_path, "onnxruntime", candidate="fp32").candidate.name == "fp32"
    with pytest.raises(InputError, match="build it with --target tensorrt"):
        hvexport.load(tmp_path, "tensorrt")


@pytest.mark.parametrize("x", [X[0], X[:0], X.astype(np.uint8), X.transpose(0, 2, 3, 1)])
def test_a_wrong_input_is_explained(tmp_path, x):
    with pytest.raises(InputError, match=r"must be float32 \[1, 3, 8, 8\]"):
        hvexport.load(write_bundle(tmp_path))(x)


def test_several_inputs_and_outputs(tmp_path):
    manifest = manifest_for([candidate("fp32", "openvino", "fp32", "model.onnx")])
    manifest.inputs = [TensorSpec(name, [2]) for name in "ba"]
    manifest.outputs = [TensorSpec(name, [2]) for name in "zy"]
    b, a = np.float32([5, 7]), np.float32([1, 2])
    with stage_bundle(tmp_path) as staging:
        text = "(float[2] b, float[2] a) => (float[2] z, float[2] y) {z = Sub(b,a) \n y = Add(b,a)}"
        staging.path("model.onnx").write_bytes(graph(text))
        staging.publish(manifest, [({"a": a, "b": b}, {"y": b + a, "z": b - a})])
    np.testing.assert_array_equal(hvexport.load(tmp_path)(b, a=a), [b - a, b + a])
    assert hvexport.verify(tmp_path).passed


def test_on_another_machine_load_checks_the_outputs_first(tmp_path):
    def built_elsewhere(manifest, _):
        selection = manifest.selected["onnxruntime"]
        selection.machine = replace(selection.machine, cpu="another")

    assert hvexport.load(write_bundle(tmp_path, edit=built_elsewhere))
    with pytest.raises(CheckFailed, match="wrong outputs on this machine"):
        hvexport.load(write_bundle(tmp_path, gain=1.5, edit=built_elsewhere))


@pytest.mark.parametrize(("batch", "frames"), [(1, False), (2, True), ("batch", True)])
def test_verify_and_predict(tmp_path, images, batch, frames):
    write_bundle(tmp_path, batch, frames)
    result = hvexport.verify(tmp_path, images)
    assert result.passed
    assert [(c.accuracy.samples, c.accuracy.top1) for c in result.candidates] == [(39, 1)] * 3
    assert result.candidates[1].accuracy.error == pytest.approx(0.02, rel=1e-3)
    found = hvexport.predict(tmp_path, [images / "red/0.png", images / "blue"], top=2).predictions
    assert [item.classes[0].label for item in found] == ["red"] + ["blue"] * 13


def test_verify_fails_a_candidate_over_budget(tmp_path, images):
    write_bundle(tmp_path, gain=1.3)
    for val in (images, None):
        result = hvexport.verify(tmp_path, val)
        assert not result.passed
        assert "FAIL: logits has error 0.3, over 0.2" in str(result)


def test_verify_refuses_too_few_images(tmp_path, images):
    with pytest.raises(InputError, match=r"13 images are too few.*give 34"):
        hvexport.verify(write_bundle(tmp_path), images / "red")


def test_untrained_weights_get_no_top1(tmp_path, images):
    text = str(hvexport.verify(write_bundle(tmp_path, trained=False), images))
    assert "untrained" in text
    assert "top-1" not in text


def test_16_bit_frames_are_not_wrapped(tmp_path):
    model = hvexport.load(write_bundle(tmp_path, frames=True))
    with pytest.raises(InputError, match=r"must be uint8 .* not uint16"):
        model(np.full((1, 8, 8, 3), 256, np.uint16))


def test_names_cannot_command_a_ci_runner(tmp_path, monkeypatch):
    def rename(manifest, staging):
        manifest.labels = ["red\n::error::label", "##[error]green", "blue"]

    monkeypatch.chdir(tmp_path)
    write_bundle(tmp_path / "bundle", edit=rename)
    Image.new("RGB", (8, 8)).save("::error::a\n::error::b.png")
    for image in ("::error::a\n::error::b.png", "gone\n  ::error::c.png"):
        output = CliRunner().invoke(app, ["predict", "bundle", image]).output
        assert "error" in output and "##[" not in output
        assert not [line for line in output.splitlines() if line.lstrip().startswith("::")]
