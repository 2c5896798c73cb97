import json

import numpy as np
import openvino as ov
import pytest
from graphs import graph, ops, outputs_of, random, run
from hypothesis import given, settings
from hypothesis import strategies as st

from hvexport.graph.files import file_bytes
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.quantize.activations import find_activations
from hvexport.quantize.approximations import count_inputs, evaluate, fit
from hvexport.quantize.assignment import precision_assignments
from hvexport.quantize.calibration import Techniques, calibrate
from hvexport.quantize.probe import Probe
from hvexport.quantize.table import read_table, restore, table_text
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.registry import TARGETS

BODIES = {"Gelu": "c = Gelu(b)", "SiLU": "s = Sigmoid(b)\n c = Mul(b, s)"}


def mlp(activation="Gelu", rows=256, more=""):
    return graph(
        f"""(float[{rows},32] x) => (float[{rows},32] y{more}) {{
        a = MatMul(x, up)
        b = Add(a, bias)
        {BODIES[activation]}
        m = MatMul(c, down)
        y = Add(m, x) }}""",
        up=random("up", (32, 128)) / 6,
        bias=(128,),
        down=random("down", (128, 32)) / 12,
    )


def calibrated(model, **techniques):
    batches = [{"x": random(str(index), (256, 32))} for index in range(8)]
    return calibrate(model, batches, batches[:4], Techniques(**techniques), outputs_of(model))


def lowered(calibration, target, max_error=1.0):
    assignment = next(precision_assignments(calibration, TARGETS[target].cost_model, max_error))
    model, integers = calibration.quantized(assignment.encodings, assignment.approximations, True)
    TARGETS[target].lower(model, TARGETS[target].default_config("int8"), integers)
    return model


@settings(max_examples=15)
@given(st.sampled_from(["Gelu", "SiLU"]), st.floats(-3, 1), st.floats(0.2, 5))
def test_a_fitted_curve_stays_close_on_inputs_of_any_size(activation, mean, spread):
    inputs = random("x", (4096,)) * np.float32(spread) + np.float32(mean)
    text = f"(float[4096] b) => (float[4096] c) {{ {BODIES[activation]} }}"
    exact = run(graph(text), {"b": inputs})["c"]

    def error(formula):
        coefficients = fit(formula, activation, count_inputs(inputs))
        return np.sqrt(np.mean(np.square(evaluate(formula, coefficients, inputs) - exact)))

    assert error("hinge") < 0.05 and error("hinges") < 0.03 and error("silu") < 0.012


@pytest.mark.parametrize("activation", BODIES)
def test_openvino_gets_a_hinge_that_costs_little_accuracy(activation):
    model, feeds = mlp(activation), {"x": random("unseen", (256, 32))}
    result = lowered(calibrated(model), "openvino")
    assert {"LeakyRelu", "HardSwish"} <= set(ops(result)) and not {"Gelu", "Sigmoid"} & {
        *ops(result)
    }
    assert relative_error(run(result, feeds, "openvino")["y"], run(model, feeds)["y"]) < 0.03


def test_on_onnxruntime_a_gelu_becomes_a_silu_with_no_operator_added():
    model, feeds = mlp(), {"x": random("unseen", (256, 32))}
    result = lowered(calibrated(model), "onnxruntime")
    linear = ["QuantizeLinear", "MatMulIntegerToFloat"]
    assert ops(result) == [*linear, "QuickGelu", *linear, "Add"]
    assert relative_error(run(result, feeds)["y"], run(model, feeds)["y"]) < 0.02


def test_the_measured_error_is_what_the_curve_alone_causes():
    model, feeds = mlp(), {"x": random("0", (256, 32))}
    calibration = calibrated(model)
    for approximation in calibration.approximations["up>Gelu"]:
        rough, _ = calibration.quantized({}, {"up>Gelu": approximation}, True)
        error = relative_error(run(rough, feeds)["y"], run(model, feeds)["y"])
        assert error == pytest.approx(approximation.error**0.5, rel=0.01)


@pytest.mark.parametrize(
    ("target", "max_error", "wanted"),
    [("openvino", 0.005, True), ("openvino", 1.0, False), ("tensorrt", 1.0, True)],
)
def test_a_tight_budget_the_option_or_the_target_keeps_it_exact(target, max_error, wanted):
    assert "Gelu" in ops(lowered(calibrated(mlp(), approximations=wanted), target, max_error))


def test_a_small_activation_or_one_whose_input_is_read_again_is_left_alone():
    assert not find_activations(mlp(rows=8).graph)
    assert not find_activations(mlp(more=", float[256,128] b").graph)


def test_one_that_ends_a_residual_branch_is_left_alone():
    text = """(float[256,64] x) => (float[256,64] y) {
        a = MatMul(x, w)
        b = Gelu(a)
        y = Add(b, x) }"""
    assert not find_activations(graph(text, w=(64, 64)).graph)


def test_a_table_keeps_the_curves_and_refuses_damaged_ones(tmp_path):
    calibration, path = calibrated(mlp()), tmp_path / "table.json"
    path.write_text(table_text(calibration, "mlp", "hash", [], Probe([], {})))
    restored, _ = restore(read_table(path, "hash", []), mlp())
    curves = (own.approximations["up>Gelu"][1] for own in (calibration, restored))
    first, second = (file_bytes(calibration.quantized({}, {"up>Gelu": c}, True)[0]) for c in curves)
    assert first == second

    table = json.loads(path.read_text())
    table["activations"]["up>Gelu"]["stand_ins"][0][1].pop()
    path.write_text(json.dumps(table))
    with pytest.raises(InputError, match="damaged at up>Gelu"):
        restore(read_table(path, "hash", []), mlp())


def test_int8_survives_an_applications_preprocessor(tmp_path):
    model = lowered(calibrated(mlp()), "openvino")
    file, _ = (
        TARGETS["openvino"]
        .compile(TemporaryModel(model, tmp_path), "int8", tmp_path / "int8", None)
        .files
    )
    prepared = ov.preprocess.PrePostProcessor(ov.Core().read_model(file)).build()
    compiled = ov.Core().compile_model(prepared, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    kernels = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
    layers = [info for info in kernels if info["layerType"].astype(str) == "FullyConnected"]
    assert [info["runtimePrecision"].astype(str) for info in layers] == ["u8", "u8"]
