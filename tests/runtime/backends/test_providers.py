"""ONNX Runtime's other providers. The CPU's kernels stand in for CUDA's, under CUDA's name."""

import json
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest
from tiny_bundles import graph, write_bundle

import hvexport
from hvexport.runtime.backends.onnxruntime.placement import cpu_fallback
from hvexport.runtime.backends.onnxruntime.session import CPU, CUDA

INT8_MODEL = graph(
    """(float[1,3,8,8] x) => (float[1,3] logits) {
        a = GlobalAveragePool(x) \n b = Flatten(a) \n c = QuantizeLinear(b, step, zero)
        logits = com.microsoft.MatMulIntegerToFloat(c, w, step, one, zero)
    }""",
    step=np.float32(1 / 255),
    one=np.float32(1),
    zero=np.uint8(0),
    w=4 * np.eye(3, dtype=np.int8),
)


@pytest.fixture
def cuda(monkeypatch):
    """Like the real provider, it has no kernel for MatMulIntegerToFloat. Lists its options."""
    given = []

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, provider_options, **more):
            super().__init__(model, options, [CPU], **more)
            self.asked = providers
            given.extend(provider_options * (providers == [CUDA]))

        def get_providers(self):
            return self.asked

        def end_profiling(self):
            file = Path(super().end_profiling())
            events = json.loads(file.read_bytes())
            for details in (event["args"] for event in events if "provider" in event["args"]):
                if details["op_name"] != "MatMulIntegerToFloat":
                    details["provider"] = self.asked[0]
            file.write_text(json.dumps(events))
            return file

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, CPU])
    return given


@pytest.fixture
def bundle(tmp_path):
    def with_integer_kernel(manifest, staging):
        staging.path("onnxruntime/int8.onnx").write_bytes(INT8_MODEL)

    return write_bundle(tmp_path, edit=with_integer_kernel)


def test_bench_does_not_select_what_cuda_left_to_the_cpu(cuda, bundle):
    result = hvexport.bench(
        bundle, targets=["onnxruntime"], provider="CUDA", seconds=0, select=True
    )
    assert result.passed and result.fastest["onnxruntime"].candidate == "fp32"
    assert "1 layer to the CPU (MatMulIntegerToFloat)" in result.skipped["onnxruntime/int8"]
    assert "int8" not in [item.candidate for item in result.measurements]
    assert hvexport.load(bundle, "onnxruntime").session.facts["device"] == CUDA
    assert cuda and all(options == {"use_tf32": "0"} for options in cuda)


def test_load_and_verify_say_where_the_work_ran(cuda, bundle, caplog):
    assert hvexport.load(bundle, "onnxruntime", device="CUDA").candidate.name == "fp32"
    assert hvexport.load(bundle, "onnxruntime", device="CUDA", candidate="int8")
    assert len(caplog.messages) == caplog.text.count("left 1 layer to the CPU") == 2
    assert "left 1 layer to the CPU" in str(hvexport.verify(bundle, provider="CUDA"))


def onnxruntime_status():
    return next(row for row in hvexport.doctor().backends if row.target == "onnxruntime")


def test_doctor_claims_no_int8_on_cuda(cuda):
    assert onnxruntime_status().devices == {CUDA: ["fp32", "fp16"], CPU: ["fp32", "int8"]}


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_doctor_does_not_list_a_provider_that_does_not_start(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["AbacusExecutionProvider", CPU])
    status = onnxruntime_status()
    assert list(status.devices) == [CPU] and "does not start" in status.advice[0]


@pytest.mark.parametrize(
    ("on_device", "on_cpu", "is_main_work"),
    [
        ("Conv FusedMatMul", "Shape Gather", None),
        ("Conv Gemm", "ConvTranspose", False),
        ("Conv Relu Add", "Conv MatMul", True),
        ("Conv Conv Conv", "QLinearConv", True),
        ("TRTKernel_graph_0", "Conv Conv", False),
        ("MemcpyFromHost", "Relu", True),
    ],
)
def test_what_counts_as_running_on_a_device(on_device, on_cpu, is_main_work):
    nodes = [(op, CUDA) for op in on_device.split()] + [(op, CPU) for op in on_cpu.split()]
    found = cpu_fallback(CUDA, nodes)
    assert (found and found.is_main_work) is is_main_work
