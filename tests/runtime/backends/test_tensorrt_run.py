"""Tests that take `gpu` run twice: on a stand-in, and under the `gpu` marker on a real one.

On a real one they use whichever TensorRT is installed.
"""

import gc
from functools import partial

import numpy as np
import pytest
from tiny_bundles import candidate, colour_model, colour_scores, write_bundle, write_images

import hvexport
from hvexport import InputError
from hvexport.runtime.backends.base import ENGINE, ModelFile
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.tensorrt import cuda
from hvexport.runtime.backends.tensorrt import engine as tensorrt_build
from hvexport.runtime.backends.tensorrt import session as runner
from hvexport.runtime.bench.profile import by_module
from hvexport.runtime.bundle.folder import Bundle

X = np.random.default_rng(0).random((17, 3, 8, 8), np.float32)


@pytest.fixture
def no_gpu():
    pytest.importorskip("tensorrt_rtx")
    if not cuda.gpu_problem():
        pytest.skip("there is a real GPU")


@pytest.fixture
def fake(no_gpu, monkeypatch):
    import fake_gpu

    device = fake_gpu.Cuda()
    for module in (cuda, runner):
        monkeypatch.setattr(module, "cudart", lambda: device)
    monkeypatch.setattr(runner, "build_engine", lambda *_: fake_gpu.PLAN)
    monkeypatch.setattr(tensorrt_build.tensorrt(), "Runtime", lambda _: fake_gpu.runtime(device))
    return device


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "fake":
        request.getfixturevalue("fake")
    else:
        assert cuda.gpu_problem() is None


def with_foreign_engine(manifest, staging, plan=b"built for another GPU"):
    files = "tensorrt/fp32.onnx", "tensorrt/fp32.engine"
    staging.path(files[0]).write_bytes(colour_model("batch"))
    staging.path(files[1]).write_bytes(plan)
    added = candidate("fp32", "tensorrt", "fp32", *files, ms=None, checked="simulated")
    manifest.candidates.append(added)


def test_changing_inputs_and_shapes(gpu):
    session = open_session("tensorrt", colour_model("batch"))
    batches = [X[:1], X[1:2], X[2:3], X[:5], X[5:10], X[3:4]]
    outputs = [session.run({"x": x})["logits"] for x in batches]
    for x, output in zip(batches, outputs, strict=True):
        np.testing.assert_allclose(output, colour_scores(x), rtol=1e-5)
    assert session.compute_ms() > 0
    with pytest.raises(InputError, match=r"to \(16, 3, 8, 8\), not \(17"):
        session.run({"x": X})
    np.testing.assert_allclose(session.run({"x": X[:1]})["logits"], outputs[0])


def test_a_foreign_engine_is_rebuilt_and_select_keeps_the_new_one(gpu, tmp_path):
    folder = write_bundle(tmp_path / "bundle", "batch", edit=with_foreign_engine)
    assert hvexport.load(folder, "tensorrt").session.built_engine
    result = hvexport.bench(folder, targets=["tensorrt"], seconds=0, select=True)
    assert result.passed
    assert result.measurements[0].compute_ms > 0
    Bundle(folder).check_files()
    model = hvexport.load(folder)
    assert (model.candidate.target, model.session.built_engine) == ("tensorrt", None)
    verified = hvexport.verify(folder, write_images(tmp_path / "val", 2), targets=["tensorrt"])
    assert verified.rows[-1].result == "pass"


def test_an_engine_that_loads_with_a_warning_about_the_gpu_model_is_rebuilt(fake, tmp_path):
    import fake_gpu

    edit = partial(with_foreign_engine, plan=fake_gpu.SIMILAR_PLAN)
    folder = write_bundle(tmp_path / "bundle", "batch", edit=edit)
    assert hvexport.bench(folder, targets=["tensorrt"], seconds=0, select=True).passed
    model = hvexport.load(folder, "tensorrt")
    assert model.session.built_engine is None
    assert (folder / model.candidate.files[-1]).read_bytes() == fake_gpu.PLAN


@pytest.mark.parametrize("writable", [True, False])
def test_compiled_kernels_are_kept_for_the_next_session(fake, tmp_path, monkeypatch, writable):
    import fake_gpu

    monkeypatch.setenv("HVEXPORT_CACHE", str(tmp_path / "cache"))
    if not writable:
        (tmp_path / "cache").touch()
    for _ in range(2):
        session = open_session("tensorrt", [ModelFile(ENGINE, fake_gpu.PLAN)])
        for x in (X[:1], X[:3]):
            np.testing.assert_allclose(session.run({"x": x})["logits"], colour_scores(x))
    assert [shape[0] for shape in fake.compiled] == [1, 3] * (1 if writable else 2)


def test_the_profile_gives_each_layers_precision(gpu):
    kernels = open_session("tensorrt", colour_model("batch"), profile=True).profile({"x": X[:1]})
    assert any(item.module and item.precisions != ["unknown"] for item in by_module(kernels))


@pytest.mark.parametrize("capturable", [True, False])
def test_buffers_and_the_graph_are_reused_and_then_freed(fake, capturable):
    fake.capturable = capturable
    session = open_session("tensorrt", b"")
    for x in np.split(X[:4], 4):
        np.testing.assert_allclose(session.run({"x": x})["logits"], colour_scores(x))
    assert session.facts["cuda_graph"] == capturable
    counted = ("cudaMalloc", "cudaStreamBeginCapture", "cudaGraphLaunch")
    assert [fake.calls.count(name) for name in counted] == [2, 1, 3 * capturable]
    del session
    gc.collect()
    assert not fake.memory


def test_without_a_gpu_nothing_reads_as_a_pass(no_gpu, tmp_path):
    folder = write_bundle(tmp_path, "batch", edit=with_foreign_engine)
    result = hvexport.verify(folder)
    assert (result.rows[-1].model, result.rows[-1].result) == ("tensorrt/fp32", "not run")
    with pytest.raises(InputError, match="no NVIDIA"):
        hvexport.load(folder, "tensorrt")
