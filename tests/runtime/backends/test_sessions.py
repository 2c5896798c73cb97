from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tiny_bundles import colour_model, colour_scores, graph

from hvexport import InputError
from hvexport.runtime.backends.openvino.session import HINT, precisions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.bench.profile import by_module, module_of

both = pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
IMAGES = np.random.default_rng(0).random((8, 1, 3, 8, 8), np.float32)


@both
def test_outputs_survive_later_calls_from_any_thread(target):
    session = open_session(target, colour_model(), threads=1)
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: session.run({"x": x})["logits"], IMAGES))
    np.testing.assert_allclose(outputs, [colour_scores(x) for x in IMAGES], rtol=1e-5)


@both
def test_read_only_and_strided_inputs(target):
    session = open_session(target, colour_model())
    for x in (IMAGES[0][:, ::-1], np.broadcast_to(IMAGES[0], IMAGES[0].shape)):
        np.testing.assert_allclose(session.run({"x": x})["logits"], colour_scores(x), rtol=1e-5)


@both
def test_inputs_are_left_as_they_were_and_outputs_keep_their_names(target):
    text = "(float[4] x) => (float[4] z, float[4] y, float[4] same) "
    model = graph(text + "{ z = Relu(x) \n y = Identity(z) \n same = Identity(x) }")
    x = np.array([-1, 2, -3, 4], np.float32)
    outputs = open_session(target, model).run({"x": x})
    assert list(outputs) == ["z", "y", "same"]
    assert x.tolist() == [-1, 2, -3, 4]
    assert not np.shares_memory(outputs["same"], x)


def test_openvino_is_true_fp32_unless_told_otherwise():
    assert open_session("openvino", colour_model()).facts["float_precision"] == "fp32"
    if "bf16" in precisions():
        session = open_session("openvino", colour_model(), settings={HINT: "bf16"})
        assert session.facts["float_precision"] == "bf16"


def test_onnxruntime_settings_reach_the_session():
    model = graph(
        "(float[2,2] x) => (float[2,2] y) { a = MatMul(x, w) \n y = Add(a, b) }",
        w=np.eye(2, dtype=np.float32),
        b=np.ones(2, np.float32),
    )

    def ops(**settings):
        session = open_session("onnxruntime", model, settings=settings, profile=True)
        return {kernel.op for kernel in session.profile({"x": np.eye(2, dtype=np.float32)})}

    assert ops(**{"session.intra_op.allow_spinning": 0}) == {"Gemm"}
    assert ops(graph_optimization_level="ORT_DISABLE_ALL") == {"MatMul", "Add"}
    assert ops(disabled_optimizers=["MatMulAddFusion"]) == {"MatMul", "Add"}
    with pytest.raises(InputError, match="no session option 'turbo'"):
        ops(turbo=True)


@both
def test_an_absent_device_is_an_error(target):
    with pytest.raises(InputError, match=r"no (device|provider) 'Abacus' here, only CPU"):
        open_session(target, colour_model(), device="Abacus")


@both
def test_a_refusal_is_one_line(target, tmp_path):
    # A file, as users have: OpenVINO 2026.2 corrupts its heap on a truncated model in memory.
    (tmp_path / "cut.onnx").write_bytes(colour_model()[:60])
    with pytest.raises(SessionError, match="cannot load") as caught:
        open_session(target, tmp_path / "cut.onnx")
    assert "\n" not in str(caught.value)


@both
def test_the_profile_names_modules(target):
    kernels = open_session(target, colour_model(), profile=True).profile({"x": IMAGES[0]})
    assert "blocks.0" in [item.module for item in by_module(kernels)]


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("layers.0.attn.qkv/MatMul_12", "layers.0.attn.qkv"),
        ("stem.conv/Conv_0/WithoutBiases", "stem.conv"),
        ("[ONNX Layer: head/Gemm_7]\x1f[ONNX Layer: act/Relu_8] __myl_Fc_myl0_3", "head"),
        ("ReorderOutput_token_3", ""),
    ],
)
def test_module_of(name, module):
    assert module_of(name) == module
