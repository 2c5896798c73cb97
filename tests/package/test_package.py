"""Choosing the candidate, the servers' repositories, and what happens to an existing folder."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
from tiny_bundles import candidate, colour_scores, write_bundle

import hvexport
from hvexport import InputError
from hvexport.package.rendering import quoted, render
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Selection
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tasks.registry import TASKS, task_record
from hvexport.runtime.tensor_spec import TensorSpec

IMAGES = np.random.default_rng(0).random((1, 3, 8, 8), np.float32)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_bundle(tmp_path_factory.mktemp("package") / "net.bundle", name="../a b.py:make")


def test_triton_gets_the_selected_onnx_file_with_labels(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package = hvexport.package(bundle, format="triton")
    model = tmp_path / "net-triton/a_b-make"
    assert package.candidate == "onnxruntime/int8"
    assert (model / "1/model.onnx").read_bytes() == (bundle / "onnxruntime/int8.onnx").read_bytes()
    assert (model / "labels.txt").read_text() == "red\ngreen\nblue\n"
    assert " ".join((model / "config.pbtxt").read_text().split()) == (
        'name: "a_b-make" backend: "onnxruntime" max_batch_size: 0 '
        'input { name: "x" data_type: TYPE_FP32 dims: [ 1, 3, 8, 8 ] } '
        'output { name: "logits" data_type: TYPE_FP32 dims: [ 1, 3 ] '
        'label_filename: "labels.txt" } instance_group { kind: KIND_CPU count: 1 }'
    )


def test_triton_batches_only_if_every_output_has_the_batch_axis(tmp_path):
    def config(*more):
        opened = Bundle(write_bundle(tmp_path / "bundle", batch="batch", frames=True))
        with opened.editing() as manifest:
            manifest.outputs += more
        package = hvexport.package(opened.folder, tmp_path / "out", "triton", name="net")
        return " ".join((package.path / "net/config.pbtxt").read_text().split())

    batched = config(TensorSpec("count", ("batch",), "int64"))
    assert "max_batch_size: 16" in batched and "dynamic_batching { }" in batched
    assert "TYPE_UINT8 dims: [ 8, 8, 3 ]" in batched
    assert "TYPE_INT64 dims: [ 1 ] reshape { shape: [ ] }" in batched
    whole = config(TensorSpec("boxes", ("found", 4)))
    assert "max_batch_size: 0" in whole and "dynamic_batching" not in whole
    assert "dims: [ -1, 8, 8, 3 ]" in whole and "dims: [ -1, 4 ]" in whole


def test_triton_builds_a_tensorrt_engine_on_the_server(tmp_path):
    def edit(manifest, staging):
        own = candidate("fp16", "tensorrt", "fp16", "model.onnx", settings={"max_batch": 4})
        manifest.candidates.append(own)

    bundle = write_bundle(tmp_path / "bundle", batch="batch", edit=edit)
    package = hvexport.package(bundle, tmp_path / "out", "triton", target="tensorrt")
    (command,) = (x for x in (package.path / "README.md").read_text().split("\n") if "trtexec" in x)
    assert {"--stronglyTyped", "--maxShapes=x:4x3x8x8"} <= set(shlex.split(command))
    assert "max_batch_size: 4\n" in (package.path / "colours/config.pbtxt").read_text()


def test_ovms_gets_files_and_settings_that_openvino_runs(bundle, tmp_path):
    package = hvexport.package(bundle, tmp_path / "out", "ovms")
    (entry,) = json.loads((package.path / "config.json").read_text())["model_config_list"]
    config = entry["config"]
    assert config["plugin_config"]["INFERENCE_PRECISION_HINT"] == "f32"
    file = package.path / config["base_path"] / "1/model.xml"
    session = open_session("openvino", file, settings=config["plugin_config"])
    np.testing.assert_allclose(session.infer([IMAGES])[0], colour_scores(IMAGES), rtol=1e-5)


def test_a_server_gets_the_best_stock_candidate_in_place_of_a_plugin(tmp_path):
    def edit(manifest, staging):
        staging.path("plugin.so").write_bytes(b"machine code")
        own = candidate("int8-plugin", "onnxruntime", "int8", "model.onnx", "plugin.so", ms=0.1)
        manifest.candidates.append(replace(own, roles=["model", "plugin x86-64"]))
        manifest.selected["onnxruntime"] = Selection(own.name, manifest.machine)

    bundle = write_bundle(tmp_path / "bundle", edit=edit)
    package = hvexport.package(bundle, tmp_path / "out", "triton")
    assert package.candidate == "onnxruntime/int8"
    assert "onnxruntime/int8-plugin needs a plugin" in str(package)


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [
        ({"format": "triton", "target": "openvino"}, "openvino/fp32"),
        ({"format": "triton", "candidate": "fp32"}, "onnxruntime/fp32"),
        ({"format": "cpp"}, "onnxruntime/int8"),
        ({"format": "cpp", "candidate": "openvino/fp32"}, "openvino/fp32"),
    ],
)
def test_target_and_candidate_choose(bundle, tmp_path, asked, chosen):
    assert hvexport.package(bundle, tmp_path / "out", **asked).candidate == chosen


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"format": "rust"}, "choose from cpp, triton, ovms"),
        ({"format": "ovms", "target": "onnxruntime"}, "ovms takes openvino, not onnxruntime"),
        ({"format": "ovms", "candidate": "int8"}, "no candidate 'int8' for ovms, only openvino/"),
        ({"target": "native"}, "build it with --target native"),
        ({"format": "triton", "name": "../up"}, "--name must match"),
        ({"name": "my-net"}, "--name must match"),
    ],
)
def test_what_cannot_be_packaged_is_refused(bundle, tmp_path, asked, message):
    with pytest.raises(InputError, match=message):
        hvexport.package(bundle, tmp_path / "out", **asked)
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_package_is_replaced_and_nothing_of_the_users_is_lost(bundle, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    for occupied in (out, bundle):
        with pytest.raises(InputError, match="holds files and is not a package"):
            hvexport.package(bundle, occupied, "triton")
    (out / "notes.txt").rename(tmp_path / "notes.txt")
    hvexport.package(bundle, out, "triton", name="old")
    (tmp_path / "notes.txt").rename(out / "notes.txt")
    hvexport.package(bundle, out, "ovms", name="new")
    assert (out / "notes.txt").read_text() == "mine" and not (out / "old").exists()
    (out / "config.json").write_text("edited")
    with pytest.raises(InputError, match=r"config\.json was edited"):
        hvexport.package(bundle, out, "ovms")
    assert (out / "config.json").read_text() == "edited"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("task", TASKS.values())
def test_the_readme_describes_every_task(bundle, task):
    manifest = replace(Bundle(bundle).manifest, task_record=task_record(task(scores=("<b>",))))
    text = render("model.md", {"manifest": manifest, "notes": []})
    assert f"The task is {task.name}" in text and "<b>" not in text


@pytest.mark.parametrize(
    ("settings", "stated"),
    [
        ({}, "The shorter side becomes 256"),
        ({"crop_mode": "squash", "size": (70, 140)}, "width is 160 and the new height is 80"),
        ({"crop_mode": "border"}, "r = max(W / 256, H / 256)"),
        ({"crop_mode": "letterbox", "anchor": "top-left"}, "on the right and below"),
        ({"crop_mode": "shorter", "max_side": 280}, "resized to 280 by 210"),
        (
            {"crop_mode": "shorter", "multiple": 32, "to_multiple": "pad"},
            "input that is 320 by 224",
        ),
        ({"mean": (0.5,), "std": (0.25,)}, "Convert to grey"),
    ],
)
def test_the_readme_states_the_preprocessing(bundle, settings, stated):
    manifest = replace(Bundle(bundle).manifest, preprocessing=Preprocessing(**settings))
    assert stated in render("model.md", {"manifest": manifest, "notes": []})


def test_a_name_stays_a_string_literal():
    assert quoted('a"\\\n??/é1') == r'"a\042\134\012\077\077/\303\2511"'
