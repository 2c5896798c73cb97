import pytest
from tiny_bundles import colour_model, graph

from hvexport import InputError
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.backends.tensorrt import cuda
from hvexport.runtime.backends.tensorrt import engine as tensorrt_build
from hvexport.runtime.backends.tensorrt.engine import TensorRtUnavailable, build_engine
from hvexport.runtime.backends.tensorrt.options import EngineOptions

pytest.importorskip("tensorrt_rtx")

ANY_SIZE = graph("(float[1,3,height,width] x) => (float[1,3,height,width] y) { y = Relu(x) }")


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_dynamic_batch_builds_with_every_option_and_a_stale_timing_cache(tmp_path):
    cache = tmp_path / "timings"
    cache.write_bytes(b"from another version")
    options = EngineOptions(workspace_mb=64, compute_capabilities=["8.9"])
    assert build_engine(colour_model("batch"), options, cache)
    assert cache.read_bytes() != b"from another version"


def test_a_dynamic_size_needs_its_range():
    with pytest.raises(InputError, match="smallest, usual and largest"):
        build_engine(ANY_SIZE)
    assert build_engine(ANY_SIZE, EngineOptions(shapes={"x": [[1, 3, n, n] for n in (4, 8, 16)]}))


def test_an_unsupported_operator_is_reported_with_its_module():
    model = graph("(float[2,2] x) => (float y) { a = Relu(x) \n y = Det(a) }")
    with pytest.raises(SessionError, match=r"cannot take Det in module blocks\.1: it has no such"):
        build_engine(model)


def test_an_unknown_compute_capability_lists_the_known_ones():
    with pytest.raises(InputError, match=r"'1\.0'.*supports.*86"):
        build_engine(colour_model(), EngineOptions(compute_capabilities=["1.0"]))


def test_without_tensorrt_the_cure_is_named(monkeypatch):
    monkeypatch.setattr(tensorrt_build, "is_installed", lambda name: False)
    with pytest.raises(TensorRtUnavailable, match="pip install"):
        tensorrt_build.tensorrt.__wrapped__()


def test_a_jetson_is_sent_to_jetpack_and_to_the_bindings_of_its_cuda(monkeypatch):
    def missing():
        raise ImportError

    monkeypatch.setattr("platform.release", lambda: "5.15.148-tegra")
    monkeypatch.setattr(tensorrt_build, "is_installed", lambda name: False)
    monkeypatch.setattr(cuda, "cudart", missing)
    with pytest.raises(TensorRtUnavailable, match="apt install nvidia-jetpack") as raised:
        tensorrt_build.tensorrt.__wrapped__()
    assert "pip install" not in str(raised.value)
    assert "JetPack 6, pip install 'cuda-bindings==12.*'" in cuda.gpu_problem()
