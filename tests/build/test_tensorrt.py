"""Engines are built by NVIDIA's compiler, and accuracy is simulated, with no GPU."""

from itertools import cycle

import hybrids
import numpy as np
import onnx
import pytest
from graphs import graph, inputs, ops, run

import hvexport
from hvexport import CheckFailed
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.quantize.half import LIMITS, magnitudes, to_half
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.tensorrt.cuda import gpu_problem
from hvexport.runtime.backends.tensorrt.engine import TensorRtUnavailable
from hvexport.runtime.bundle.manifest import KernelCounts
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.tensorrt import target as tensorrt_target
from hvexport.targets.tensorrt.simulation import simulate
from hvexport.targets.tensorrt.target import check_quantizers

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


@pytest.fixture
def build(colour_images, tmp_path):
    def call(model, **options):
        return hvexport.build(
            model, tmp_path / "b", targets=["tensorrt"], **colour_images, **options
        )

    return call


@pytest.mark.skipif(not gpu_problem(), reason="with a GPU the engines are run")
def test_every_precision_is_built_and_none_reads_as_a_hardware_pass(build):
    result = build(hybrids.trained(), batch="dynamic")
    assert [item.name for item in result.manifest.kept] == ["fp32", "fp16", "int8"]
    for item in result.manifest.kept:
        assert (result.path / item.files[1]).stat().st_size > 1000
        assert item.latency is None and item.accuracy.agreement == 1
        assert f"{item.key}: {item.kernel_counts}" in result.manifest.notes
        assert item.kernel_counts.fused_attentions == (item.name != "fp32")
    assert str(result).count("built, not run; accuracy simulated") == 3
    quantized = onnx.load(result.path / "tensorrt/int8.onnx").graph
    stored = {tensor.data_type for tensor in quantized.initializer}
    assert {onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16} <= stored


def test_what_would_overflow_stays_in_fp32(build):
    result = build(hybrids.trained(gain=1e6), precision="fp16")
    assert result.manifest.kept[-1].accuracy.error < 0.01


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_planted_overflow_fails(build, monkeypatch):
    monkeypatch.setattr("hvexport.quantize.half._needs_float", lambda *_: False)
    with pytest.raises(CheckFailed, match="NaN or infinity"):
        build(hybrids.trained(gain=1e6), precision="fp16")


def test_without_tensorrt_the_onnx_files_are_still_written(build, monkeypatch):
    def absent(*_):
        raise TensorRtUnavailable("TensorRT is not installed")

    monkeypatch.setattr(tensorrt_target, "build_engine", absent)
    result = build(hybrids.trained(), precision="int8")
    assert result.manifest.kept[-1].files == ["tensorrt/int8.onnx"]
    assert "ONNX written, not built; accuracy simulated" in str(result)


def test_the_simulation_rounds_between_operators(tmp_path):
    def simulated(model):
        draft = TemporaryModel(model, tmp_path)
        return simulate(draft.path).run(feeds)["y"]

    model = graph(
        """(float[4,8] x) => (float[4,8] y) {
        a = Mul(x, up)
        b = Mul(a, up)
        c = Div(b, up)
        y = Div(c, up) }""",
        up=1000.0,
    )
    feeds, careless, careful = inputs(model), model.clone(), model.clone()
    assert to_half(careless, {}, LIMITS[0]) == []
    assert np.isinf(simulated(careless)).any()
    kept = to_half(careful, magnitudes(model, [feeds]), LIMITS[0])
    assert [node.op_type for node in kept] == ["Mul", "Div"] and ops(careful).count("Cast") == 4
    error = relative_error(simulated(careful), run(model, feeds)["y"])
    assert 1e-5 < error < 1e-3


@pytest.mark.parametrize(
    ("changes", "axis", "fault"),
    [
        ({}, 1, None),
        ({}, 0, "another axis"),
        ({"zero": np.uint8(0)}, 1, "zero point"),
        ({"zero": np.int8(3)}, 1, "zero point"),
        ({"scale": np.ones(4), "zero": np.zeros(4, np.int8)}, 1, "by channel"),
    ],
)
def test_rules_that_the_builder_does_not_enforce(changes, axis, fault):
    sound = {"scale": 0.1, "zero": np.int8(0), "steps": np.ones(4), "zeros": np.zeros(4, np.int8)}
    model = graph(
        f"""(float[4,4] x) => (float[4,4] y) {{
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        w = DequantizeLinear<axis={axis}>(whole, steps, zeros)
        y = MatMul(d, w) }}""",
        whole=np.ones((4, 4), np.int8),
        **sound | changes,
    )
    if fault is None:
        assert check_quantizers(model.graph) is None
    else:
        with pytest.raises(CheckFailed, match=fault):
            check_quantizers(model.graph)


@pytest.mark.skipif(not gpu_problem(), reason="with a GPU the engines are timed")
@pytest.mark.parametrize(
    ("kernels", "chosen", "note"),
    [((9, 5), "plain", "7 kernels"), ((), "lowered", "unknown")],
)
def test_with_no_gpu_the_graph_with_fewer_kernels_is_kept(
    build, monkeypatch, kernels, chosen, note
):
    in_order = cycle([KernelCounts(count, 0, 0) for count in (*kernels, 7)] if kernels else [None])
    monkeypatch.setattr(tensorrt_target, "count_kernels", lambda *_: next(in_order))
    result = build(hybrids.trained(), precision="fp16")
    assert [item.tuning["graph"] for item in result.manifest.kept] == [chosen] * 2
    assert any("tensorrt/fp16" in line and note in line for line in result.manifest.notes)
    stored = onnx.load(result.path / "tensorrt/fp16.onnx").graph.initializer
    assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in stored}


def test_with_a_gpu_the_graphs_are_timed_as_engines(build, monkeypatch):
    def on_the_cpu(name, content, settings):
        opened.append((name, settings["max_batch"]))
        return open_session("onnxruntime", content, threads=1)

    opened = []
    monkeypatch.setattr(tensorrt_target, "devices", lambda: ["0"])
    monkeypatch.setattr(tensorrt_target, "open_session", on_the_cpu)
    build(hybrids.trained(), precision="fp32", engine={"max_batch": 4})
    assert opened == [("tensorrt", 4)] * 2


@pytest.mark.gpu
def test_with_a_gpu_every_precision_is_tuned_run_and_timed(build):
    kept = build(hybrids.trained()).manifest.kept
    assert [(item.checked, item.latency is None) for item in kept] == [("run", False)] * 3
