import json
import shutil

import hybrids
import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
from typer.testing import CliRunner

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.build import benchmark as racing
from hvexport.cli import app
from hvexport.regression.latency import speedups
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.bench.timing import summarize
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.classification import expected_changes
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.registry import TARGETS

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

CPU = ("onnxruntime", "openvino")
REPLAY = {f"{target}/{precision}": {} for target in CPU for precision in ("fp32", "bf16", "int8")}


@pytest.fixture(scope="module")
def built(colour_images, tmp_path_factory, brief_benchmarks):
    folder = tmp_path_factory.mktemp("built") / "bundle"
    return hvexport.build(hybrids.trained(), folder, precision="int8", **colour_images)


@pytest.fixture
def build(colour_images, tmp_path):
    def call(model=None, **options):
        options = {**colour_images, "targets": ["onnxruntime"], "tuning": REPLAY, **options}
        return hvexport.build(model or hybrids.trained(), tmp_path / "bundle", **options)

    return call


def candidate(result, key):
    return next(item for item in result.manifest.candidates if item.key == key)


@pytest.mark.parametrize("target", CPU)
def test_int8_is_selected_and_gives_pytorchs_answer(built, target):
    chosen = candidate(built, f"{target}/int8")
    assert built.manifest.is_selected(chosen)
    assert chosen.accuracy.samples == 45 and chosen.accuracy.agreement == 1
    assert chosen.accuracy.top1 == built.manifest.reference.top1 > 0.9
    assert chosen.int8_share > 0.5 and chosen.latency.p50_ms > 0
    image = built.manifest.preprocessing(hybrids.pixels((200, 60, 60), np.random.default_rng(9)))
    expected = hybrids.trained()(torch.from_numpy(image[None])).detach().numpy()
    assert 0 < relative_error(hvexport.load(built, target=target)(image[None]), expected) < 0.1


@pytest.mark.parametrize("target", CPU)
def test_integer_kernels_really_run(built, target):
    chosen, bundle = candidate(built, f"{target}/int8"), Bundle(built)
    file = bundle.path(chosen.files[0])
    session = open_session(target, file, settings=chosen.settings, profile=True)
    kernels = session.profile(bundle.samples()[0][0], runs=1)
    products = ("MatMulIntegerToFloat", "QLinearConv", "FullyConnected", "Convolution")
    integer = [k for k in kernels if k.precision == "int8" and k.op.endswith(products)]
    assert len(integer) == sum(layer.precision == "int8" for layer in chosen.layers) >= 5


def test_the_runtimes_files_load_without_hvexport(built):
    for item in built.manifest.kept:
        file = built.path / item.files[0]
        if item.target == "onnxruntime":
            assert onnxruntime.InferenceSession(file).get_outputs()
        elif item.target == "openvino":
            assert openvino.Core().compile_model(file, "CPU").outputs
    assert {node.domain for node in onnx.load(built.path / "model.onnx").graph.node} == {""}


def test_the_table_names_classes_and_the_plain_export(built, colour_images):
    assert built.manifest.labels == list(hybrids.COLOURS)
    rows = {line.split()[0]: line for line in str(built).splitlines() if line}
    assert "reference" in rows["PyTorch"] and "unoptimized export" in rows["openvino/plain"]
    assert hvexport.verify(built, colour_images["val"]).passed


def test_replayed_choices_give_the_same_files(built, build):
    tuning = {item.key: item.tuning for item in built.manifest.kept}
    again = build(precision="int8", targets=built.manifest.targets, tuning=tuning)
    for item in built.manifest.kept:
        assert candidate(again, item.key).tuning == item.tuning
        for name in item.files:
            if not name.endswith(".xml"):  # OpenVINO numbers its nodes through the process
                assert again.manifest.hashes[name] == built.manifest.hashes[name]


def test_auto_selects_the_fastest_that_passes(build):
    manifest = build(targets=["openvino"]).manifest
    times = {item.name: item.latency.p50_ms for item in manifest.kept}
    assert {"fp32", "int8"} <= set(times)
    assert times[manifest.selected["openvino"].candidate] == min(times.values())


@pytest.mark.parametrize(("largest", "races"), [(1e9, 1), (0, 2)])
def test_only_a_large_models_plain_exports_race_apart(build, monkeypatch, largest, races):
    fields = []

    def ever_slower(calls, seconds, min_rounds=7):
        fields.append(set(calls))
        times = {key: len(fields) * (3.0 if "plain" in key else 1.0) for key in calls}
        return {key: summarize([[ms]] * min_rounds) for key, ms in times.items()}

    monkeypatch.setattr(racing, "_LARGEST_FOR_ONE_RUN", largest)
    monkeypatch.setattr(racing, "time_interleaved", ever_slower)
    manifest = build(precision="int8", targets=CPU).manifest
    assert len(fields) == races and fields[0] > {item.key for item in manifest.kept}
    assert ("openvino/int8" in fields[-1]) == (races == 1)
    assert [item.latency.p50_ms for item in manifest.candidates] == [3, 1, 1] * 2
    assert {speedup.low for speedup in speedups(manifest).values()} == {3}
    assert any("scaled to match" in note for note in manifest.notes) == (races == 2)


def test_auto_rejects_what_misses_the_budget(build):
    result = build(budget=Budget(int8_error=1e-7))
    assert result.manifest.selected["onnxruntime"].candidate == "fp32"
    assert "over 1e-07" in candidate(result, "onnxruntime/int8").rejected
    assert not (result.path / "onnxruntime/int8.onnx").exists()


def test_layers_return_to_float_until_the_budget_holds(build):
    loose = candidate(build(precision="int8"), "onnxruntime/int8")
    budget = Budget(int8_error=loose.accuracy.error / 3)
    tight = candidate(build(precision="int8", budget=budget, tuning={}), loose.key)
    assert tight.accuracy.error <= budget.int8_error and tight.int8_share < loose.int8_share


def test_a_named_precision_that_misses_fails_and_leaves_the_earlier_bundle(built, build, tmp_path):
    shutil.copytree(built, tmp_path / "bundle")
    with pytest.raises(CheckFailed, match=r"int8 failed at stage precision, where \w+"):
        build(precision="int8", budget=Budget(int8_error=1e-7))
    assert Bundle(tmp_path / "bundle").manifest.build_id == built.manifest.build_id


def test_a_damaged_lowering_writes_nothing(build, tmp_path, monkeypatch):
    def damage(model, config, integers):
        next(node for node in model.graph if node.op_type == "Gelu").op_type = "Relu"

    monkeypatch.setattr(TARGETS["onnxruntime"], "lower", damage)
    with pytest.raises(CheckFailed, match="onnxruntime/fp32 failed"):
        build(precision="fp32")
    assert not list(tmp_path.iterdir())


def test_trained_weights_without_images_get_fp32_and_a_hint(build):
    result = build(calibration=None, val=None, targets=CPU)
    assert {item.precision for item in result.manifest.kept} == {"fp32"}
    assert "--calibration" in str(result)
    with pytest.raises(InputError, match="needs images"):
        build(calibration=None, precision="int8")


def test_untrained_weights_calibrate_on_synthetic_images_and_get_no_top1(build):
    result = build(hybrids.Hybrid(), untrained=True, calibration=None, precision="int8")
    accuracy = candidate(result, "onnxruntime/int8").accuracy
    assert accuracy.top1 is None and accuracy.agreement is None and "untrained" in str(result)


def test_images_are_held_back_without_val(build, colour_images):
    result = build(calibration=colour_images["val"], val=None, precision="int8")
    assert candidate(result, "onnxruntime/int8").accuracy.samples == 34
    assert "calibrated on 11 " in str(result)


@pytest.mark.parametrize(
    ("calibration", "val", "message"),
    [
        ("calibration", None, "at least 42"),
        ("val", "calibration", "give 34"),
        ("val", "val", "in --val too"),
    ],
)
def test_images_that_cannot_give_a_verdict_are_refused(
    build, colour_images, calibration, val, message
):
    with pytest.raises(InputError, match=message):
        build(calibration=colour_images[calibration], val=colour_images.get(val))


def test_a_dynamic_batch_with_frames_from_an_iterable(build, colour_images):
    images = (file for file in sorted(colour_images["calibration"].rglob("*.png")))
    result = build(
        calibration=images, batch="dynamic", uint8_input=True, precision="int8", targets=CPU
    )
    frames = np.full((4, 32, 32, 3), hybrids.COLOURS["green"], np.uint8)
    for target in CPU:
        assert hvexport.load(result, target=target)(frames).argmax(1).tolist() == [1] * 4


@pytest.mark.parametrize("options", [{"batch": 4}, {"precision": "fp16"}, {"opset": 18}])
def test_other_shapes_and_precisions(build, options):
    result = build(**{"precision": "int8", "targets": CPU, **options})
    assert all(item.accuracy.agreement == 1 for item in result.manifest.kept)


def test_a_table_rebuilds_int8_without_the_images(built, build, tmp_path):
    shutil.copytree(built, tmp_path / "bundle")
    table = tmp_path / "bundle/calibration.json"
    content = table.read_bytes()
    assert "mlp.1.weight" in json.loads(content)["layers"]
    judged = candidate(build(calibration=table, precision="int8"), "onnxruntime/int8")
    assert judged.accuracy.agreement == 1 and judged.int8_share > 0.5
    blind = build(calibration=table, val=None, precision="int8")
    assert "accuracy unchecked" in str(blind) and "rounded to the nearest" in str(blind)
    assert table.read_bytes() == content


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.update(weights_hash="0"), "other weights"),
        (lambda table: table.update(format_version=99), "version 99"),
        (lambda table: table.update(preprocessing=[0] * 6), "another mean"),
        (lambda table: table["layers"]["down.weight"].update(mean="AAAA"), "damaged at down"),
    ],
)
def test_a_wrong_table_is_refused(built, build, tmp_path, change, message):
    table = json.loads((built.path / "calibration.json").read_text())
    change(table)
    (tmp_path / "table.json").write_text(json.dumps(table))
    with pytest.raises(InputError, match=message):
        build(calibration=tmp_path / "table.json", precision="int8")


def test_the_command_prints_json_and_exits_by_the_verdict(colour_images, tmp_path):
    command = [
        *("build", f"{hybrids.__file__}:trained", "--size", "32", "-o", str(tmp_path / "bundle")),
        *("--target", "onnxruntime", "--val", str(colour_images["val"]), "--json"),
    ]
    done = CliRunner().invoke(app, [*command, "--precision", "fp32"])
    assert done.exit_code == 0 and json.loads(done.stdout)["manifest"]["selected"]
    assert (
        CliRunner().invoke(app, [*command, "--precision", "fp16", "--half-error", "0"]).exit_code
        == 1
    )
    assert CliRunner().invoke(app, [*command, "--precision", "bf16"]).exit_code == 2
    assert CliRunner().invoke(app, [*command, "--precision", "int4"]).exit_code == 2


def test_expected_changes_follows_the_real_rate():
    random = np.random.default_rng(0)
    scores = random.normal(size=(4000, 2))
    noisy = scores + 0.1 * random.normal(size=scores.shape)
    real = np.mean(scores.argmax(1) != noisy.argmax(1))
    assert expected_changes(noisy[:300], scores[:300]) == pytest.approx(real, rel=0.4)
    assert expected_changes(scores, scores) == 0


@pytest.mark.parametrize(("ties", "within_budget"), [(3, True), (15, False)])
def test_a_few_near_ties_are_chance_and_many_are_not(ties, within_budget):
    leads = np.concatenate([np.full(ties, 1e-3), np.linspace(0.3, 6, 50 - ties)])
    scores = np.stack([leads, np.zeros(50)], axis=1)
    noisy = scores + np.random.default_rng(0).normal(0, 0.05, scores.shape)
    assert (expected_changes(noisy, scores) < 0.02) == within_budget


def test_a_dynamic_size_has_integer_kernels_too(build):
    layers = (torch.nn.Conv2d(3, 16, 3), torch.nn.Conv2d(16, 32, 1), torch.nn.Conv2d(32, 8, 3))
    model = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1], torch.nn.ReLU(), layers[2])
    result = build(model, dynamic_size=True, precision="int8", targets=CPU)
    kinds = [node.op_type for node in onnx.load(result.path / "onnxruntime/int8.onnx").graph.node]
    quantized = candidate(result, "onnxruntime/int8").layers
    assert kinds.count("QLinearConv") == kinds.count("MatMulIntegerToFloat") == 1
    assert sum(layer.precision == "int8" for layer in quantized) == 2
    assert hvexport.load(result)(np.zeros((1, 3, 20, 50), np.float32)).shape == (1, 8, 16, 46)
