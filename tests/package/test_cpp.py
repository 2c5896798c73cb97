"""Builds and runs the C++ projects."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from compiling import linux_only
from graphs import graph
from hypothesis import given, settings
from hypothesis import strategies as st
from openvino.utils import get_cmake_path
from tiny_bundles import candidate, manifest_for

import hvexport
from hvexport import InputError
from hvexport.build.staging import stage_bundle
from hvexport.graph.files import file_bytes
from hvexport.kernels.compiler import compile_model
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.detection import Detection
from hvexport.runtime.tasks.preprocessing import (
    ANCHORS,
    CROP_MODES,
    INTERPOLATIONS,
    Preprocessing,
)
from hvexport.runtime.tasks.registry import task_record
from hvexport.runtime.tensor_spec import TensorSpec
from hvexport.targets.native.target import own_instruction_set

pytestmark = [
    linux_only,
    pytest.mark.skipif(
        not (shutil.which("cmake") and shutil.which("c++")), reason="needs CMake and a C++ compiler"
    ),
]
ODD_NAME = 'mask "\\ ??/ é'


def write_bundle(folder, model, feeds, targets, **fields):
    """A bundle with FP32 files of `model`. The first of `targets` is the fastest."""
    candidates = []
    with stage_bundle(folder) as staging:
        staging.path("model.onnx").write_bytes(file_bytes(model))
        for rank, target in enumerate(targets):
            stem = staging.path(f"{target}/fp32")
            if target == "native":
                files = compile_model(model.clone(), [own_instruction_set()], stem)
            else:
                files = {stem.with_suffix(".xml"): "model", stem.with_suffix(".bin"): "weights"}
                read = ov.Core().read_model(file_bytes(model))
                ov.save_model(read, stem.with_suffix(".xml"), compress_to_fp16=False)
            names = [path.relative_to(staging.folder).as_posix() for path in files]
            own = candidate("fp32", target, "fp32", *names, ms=1.0 + rank)
            candidates.append(replace(own, roles=list(files.values())))
        specs = [
            [
                TensorSpec(
                    v.name,
                    tuple(n if isinstance(n, int) else str(n) for n in v.shape),
                    str(v.dtype.numpy()),
                )
                for v in values
            ]
            for values in (model.graph.inputs, model.graph.outputs)
        ]
        manifest = replace(manifest_for(candidates), inputs=specs[0], outputs=specs[1], **fields)
        outputs = open_session("onnxruntime", file_bytes(model)).run(feeds)
        staging.publish(manifest, [(feeds, outputs)])
    return folder


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """Class scores and a label map, for a dynamic batch of letterboxed images."""
    model = graph(
        """(float[batch,3,16,24] x) => (float[batch,3] logits, int64[batch,16,24] mask) {
            a = Conv<pads=[1,1,1,1]>(x, w)
            b = GlobalAveragePool(a)
            logits = Flatten(b)
            mask = ArgMax<axis=1, keepdims=0>(a)
        }""",
        w=(3, 3, 3, 3),
    )
    model.graph.outputs[1].name = ODD_NAME
    feeds = {"x": np.random.default_rng(0).normal(size=(2, 3, 16, 24)).astype(np.float32)}
    letterbox = Preprocessing((16, 24), crop_mode="letterbox")
    folder = tmp_path_factory.mktemp("cpp") / "net.bundle"
    return write_bundle(folder, model, feeds, ["native", "openvino"], preprocessing=letterbox)


def compiled(package, *programs):
    flags = ["-DCMAKE_BUILD_TYPE=None", "-DCMAKE_CXX_FLAGS=-Wall -Werror"]  # quick to compile
    flags += [f"-DOpenVINO_DIR={get_cmake_path()}"]
    for arguments in (["-S.", "-Bbuild", *flags], ["--build", "build", "--target", *programs]):
        done = run(package, "cmake", *arguments)
        assert done.returncode == 0, done.stdout + done.stderr
    return Path(package)


def run(folder, *command):
    return subprocess.run(command, cwd=os.fspath(folder), capture_output=True, text=True)


@pytest.fixture(scope="module")
def native(bundle):
    package = hvexport.package(bundle, bundle.with_name("native project"))
    assert package.candidate == "native/fp32"
    return compiled(package, "self_test", "predict")


def test_native_passes_its_self_test_and_predicts_as_python_does(bundle, native):
    done = run(native, "build/self_test")
    assert (done.returncode, done.stdout.count(": pass")) == (0, 4), done
    assert np.load(native / "test/output1.npy").shape == (2, 16, 24)
    found = hvexport.load(bundle).predict(native / "test/image0.ppm")
    printed = run(native, "build/predict", "test/image0.ppm").stdout
    assert printed.endswith(f"class {found.class_ids[0]} {found.labels[0]}\n")


@pytest.mark.parametrize("name", ["tensor1", "output0", "output1"])
def test_the_self_test_fails_on_a_small_difference(native, tmp_path, name):
    copy = shutil.copytree(native, tmp_path / "copy", ignore=shutil.ignore_patterns("build"))
    array = np.load(copy / f"test/{name}.npy")
    array.flat[-1] += 0.01 if array.dtype.kind == "f" else 1
    np.save(copy / f"test/{name}.npy", array)
    done = run(copy, native / "build/self_test")
    assert (done.returncode, done.stdout.count("FAIL")) == (1, 1)


def test_a_missing_model_is_an_error_and_no_crash(native):
    done = run(native, "build/predict", "test/image0.ppm", "absent")
    assert done.returncode == 2 and "the model does not load" in done.stderr


def test_openvino_passes_its_self_test(bundle, tmp_path):
    package = hvexport.package(bundle, tmp_path / "project", target="openvino", name="net")
    done = run(compiled(package, "self_test"), "build/self_test")
    assert (done.returncode, done.stdout.count(": pass")) == (0, 4), done
    assert '["INFERENCE_PRECISION_HINT"] = "f32"' in (package.path / "src/model.cpp").read_text()


def test_machine_code_from_elsewhere_is_not_run_without_trust(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("HVEXPORT_CACHE", str(tmp_path / "another user"))
    assert hvexport.package(bundle, tmp_path / "a").candidate == "openvino/fp32"
    assert hvexport.package(bundle, tmp_path / "a", trust=True).candidate == "native/fp32"
    with pytest.raises(InputError, match="--trust"):
        hvexport.package(bundle, tmp_path / "b", candidate="native/fp32")
    assert not (tmp_path / "b").exists()


@pytest.fixture(scope="module")
def preprocessor(native):
    source, library = Path(__file__).with_name("preprocess_cases.cpp"), "build/libhvexport_model.a"
    done = run(native, "c++", "-std=c++17", "-Iinclude", source, library, "-o", "build/cases")
    assert done.returncode == 0, done.stderr
    with subprocess.Popen(native / "build/cases", stdin=-1, stdout=-1) as process:
        yield process


@st.composite
def preprocessings(draw):
    channels, size = draw(st.sampled_from([3, 1])), draw(st.tuples(*[st.integers(1, 40)] * 2))

    def each_channel(low, high):
        return draw(st.tuples(*[st.floats(low, high, allow_subnormal=False)] * channels))

    return Preprocessing(
        draw(st.sampled_from([size, size[:1] * 2])),
        each_channel(0, 1),
        each_channel(0.1, 1),
        draw(st.sampled_from([0.875, 0.9, 1.0, 1.15])),
        draw(st.sampled_from(CROP_MODES)),
        draw(st.sampled_from(INTERPOLATIONS)),
        each_channel(0, 255),
        draw(st.sampled_from(ANCHORS)),
        draw(st.none() | st.integers(40, 70)),
        draw(st.sampled_from([1, 8])),
        draw(st.sampled_from(["down", "up", "pad"])),
        draw(st.sampled_from(["timm", "transformers"])),
        draw(st.booleans()),
    )


@settings(max_examples=400)
@given(preprocessings(), st.tuples(*[st.integers(1, 130)] * 2), st.integers(0, 2), st.booleans())
def test_preprocessing_equals_pythons_bit_for_bit(preprocessor, p, size, pixel_format, as_frames):
    is_bgr, is_grey = pixel_format == 1, pixel_format == 2
    image = np.random.default_rng(size).integers(0, 256, (*size, 1 if is_grey else 3), np.uint8)
    rows = np.pad((image[..., ::-1] if is_bgr else image).reshape(size[0], -1), ((0, 0), (0, 5)))
    numbers = [*p.size, len(p.mean), *(v for own in (p.mean, p.std, p.fill) for v in (own * 3)[:3])]
    numbers += [p.crop, int(p.bgr), ANCHORS.index(p.anchor), p.max_side or 0, p.multiple]
    numbers += [int(p.rounding == "timm"), int(as_frames), CROP_MODES.index(p.crop_mode)]
    numbers += [INTERPOLATIONS.index(p.interpolation), ["down", "up", "pad"].index(p.to_multiple)]
    numbers += [pixel_format, *size, rows.shape[1]]
    preprocessor.stdin.write(f"{' '.join(map(str, numbers))}\n".encode() + rows.tobytes())
    preprocessor.stdin.flush()
    expected = (p.frame(image) if as_frames else p(image))[None]
    *shape, x, y = preprocessor.stdout.readline().split()
    got = np.empty(list(map(int, shape)), expected.dtype)
    preprocessor.stdout.readinto(got)
    np.testing.assert_array_equal(got, expected, strict=True)
    corner = p.geometry(*size).boxes_in_image(np.array([3.0, 5, 3, 5]))[:2]
    np.testing.assert_allclose([float(x), float(y)], corner, rtol=1e-5)


def test_a_type_that_cpp_lacks_is_refused(tmp_path):
    model = graph("(float[1,4] x) => (float16[1,4] y) { y = Cast<to=10>(x) }")
    feeds, tensors = {"x": np.ones((1, 4), np.float32)}, {"task_record": task_record(Task())}
    bundle = write_bundle(tmp_path / "half", model, feeds, ["openvino"], **tensors)
    with pytest.raises(InputError, match="y is float16"):
        hvexport.package(bundle, tmp_path / "project")


@pytest.mark.slow
def test_several_inputs_that_are_not_images(tmp_path):
    model = graph("(float[2,32] a, float[2,32] b) => (float[2,32] y) { y = Mul(a, b) }")
    feeds = dict(zip("ab", np.random.default_rng(0).random((2, 2, 32), np.float32), strict=True))
    tensors = {"preprocessing": None, "labels": None, "task_record": task_record(Task())}
    bundle = write_bundle(tmp_path / "pair", model, feeds, ["native"], **tensors)
    done = run(compiled(hvexport.package(bundle, tmp_path / "project"), "all"), "build/self_test")
    assert (done.returncode, done.stdout.count(": pass")) == (0, 1), done


@pytest.mark.slow
def test_a_detectors_sorted_boxes_may_come_in_another_order(tmp_path):
    corners = np.arange(8, dtype=np.float32)[None, :, None] * 20 + np.float32([0, 0, 9, 9])
    model = graph(
        """(uint8[1,8,8,3] x) => (float[1,8,6] rows) {
            a = Cast<to=1>(x)
            b = ReduceMean<keepdims=0>(a, axes)
            c = Div(b, white)
            scores = Unsqueeze(c, last)
            rows = Concat<axis=2>(corners, scores, classes)
        }""",
        axes=[2, 3],
        white=255.0,
        last=[2],
        corners=corners,
        classes=np.zeros((1, 8, 1)),
    )
    task = task_record(Detection(layout="rows", names=(("rows", "", ""),)))
    feeds = {"x": np.full((1, 8, 8, 3), 200, np.uint8)}
    bundle = write_bundle(tmp_path / "detector", model, feeds, ["openvino"], task_record=task)
    project = compiled(hvexport.package(bundle, tmp_path / "project"), "self_test")
    rows = np.load(file := project / "test/output0.npy")
    for changed, status in ((rows[:, ::-1], 0), (rows * 1.01, 1), (rows[:, :5], 1)):
        np.save(file, np.ascontiguousarray(changed))
        assert run(project, "build/self_test").returncode == status
