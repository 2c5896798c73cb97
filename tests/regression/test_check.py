"""Real builds of a tiny model, with made-up times in place of the race."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

import hvexport
from hvexport import InputError
from hvexport.build import benchmark, search
from hvexport.regression.recipe_check import check_recipe
from hvexport.runtime.bench.timing import summarize
from hvexport.runtime.bundle.folder import Bundle
from hvexport.testing import assert_no_regression

NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, hidden=128, shift=0, shuffle=False, dynamic=False, pair=False):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 32, 4, 4), nn.Linear(32, 40)
        self.up, self.down = nn.Linear(32, hidden), nn.Linear(hidden, 32)
        self.head.bias.data[7] += shift
        self.shuffle, self.dynamic, self.pair = shuffle, dynamic, pair

    def forward(self, x):
        x = self.stem(x).flatten(2).transpose(1, 2)
        y = self.up(x).relu()
        x = x + (y @ (self.down.weight.T * x.mean()) if self.dynamic else self.down(y))
        if self.shuffle:
            y = x.reshape(1, 4, 4, 4, 32).permute(0, 3, 1, 4, 2)
            x = nn.functional.max_pool3d(y, 3, 1, 1).permute(0, 4, 2, 1, 3).reshape(1, 64, 32)
        scores = self.head(x.mean(1))
        return (scores, x) if self.pair else scores
"""
RECIPE = """model = "net.py:Net"
untrained = true
size = 32
threads = 1
targets = ["onnxruntime"]
precisions = ["int8"]
"""


def fake_timings(patch, *slowdowns):
    """In each race the plain export, which is first, takes 1 ms and the rest the next slowdown."""
    remaining = list(slowdowns)

    def time_interleaved(candidates, seconds):
        ms = remaining.pop(0) if remaining else 0.5
        return {key: summarize([[ms if i else 1.0]] * 6) for i, key in enumerate(candidates)}

    patch.setattr(benchmark, "time_interleaved", time_interleaved)
    return remaining


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "net.py").write_text(NET)
    (folder / "net.toml").write_text(RECIPE)
    with pytest.MonkeyPatch.context() as patch:
        fake_timings(patch)
        patch.setattr(
            search,
            "time_interleaved",
            lambda calls, *_, **__: dict.fromkeys(calls, summarize([[1.0]])),
        )
        assert check_recipe(folder / "net.toml", update=True).status == "updated"
    return folder


@pytest.fixture
def recipe(project, tmp_path, monkeypatch):
    fake_timings(monkeypatch)
    monkeypatch.delattr(search, "time_interleaved")  # a check replays, and never tunes
    return shutil.copytree(project, tmp_path / "moved") / "net.toml"


def failures(recipe, more=""):
    recipe.write_text(recipe.read_text() + more)
    found = {}
    for difference in check_recipe(recipe).failures:
        found[difference.cause] = f"{found.get(difference.cause, '')}{difference.text}\n"
    return found


def edit_baseline(recipe, edit):
    path = recipe.with_suffix(".baseline.json")
    data = json.loads(path.read_text())
    edit(data)
    path.write_bytes(json.dumps(data, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))


def test_an_unchanged_recipe_passes_and_leaves_its_small_baseline_alone(recipe):
    before = {path: path.read_bytes() for path in recipe.parent.glob("*.*")}
    assert_no_regression(recipe)
    assert {path: path.read_bytes() for path in recipe.parent.glob("*.*")} == before
    assert len(before[recipe.with_suffix(".baseline.json")]) < 4000


def test_parity_fails_and_an_update_then_writes_nothing(recipe, monkeypatch):
    assert "onnxruntime/int8" in failures(recipe, "[budget]\nint8_error = 1e-6")["parity"]
    before = recipe.with_suffix(".baseline.json").read_bytes()
    recipe.write_text(RECIPE + "[budget]\nfp32_error = 0")
    assert check_recipe(recipe, update=True).status == "FAILED"
    assert recipe.with_suffix(".baseline.json").read_bytes() == before


def test_one_output_value_that_moved_fails_the_assertion(recipe):
    recipe.write_text(RECIPE + "[args]\nshift = 0.002")
    with pytest.raises(AssertionError, match=r"outputs: output moved by .* weights changed too"):
        assert_no_regression(recipe)


def test_changed_inputs_and_outputs_fail(recipe):
    text = failures(recipe, "batch = 2\nmean = 0.5\n[args]\npair = true")["interface"]
    assert "'input' was float32[1, 3, 32, 32], and is now float32[2, 3, 32, 32]" in text
    assert "'output_1' was absent" in text
    assert "mean 0.5 0.5 0.5" in text


def test_more_nodes_transposes_and_axes_fail(recipe):
    found = failures(recipe, "[args]\nshuffle = true")
    assert "model.onnx: 4 -> 5 axes" in found["rank"]
    assert "onnxruntime/fp32" in found["nodes"]
    assert "model.onnx" in found["transposes"]


def test_a_larger_file_fails(recipe):
    assert "onnxruntime/int8" in failures(recipe, "[args]\nhidden = 160")["size"]


def test_a_layer_that_fell_back_to_float_fails(recipe):
    assert "fell back to float" in failures(recipe, "[args]\ndynamic = true")["int8"]


def test_a_fallback_is_named_beside_grown_error_and_changed_packages(recipe):
    def edit(data):
        metrics = data["candidates"]["onnxruntime/int8"]
        metrics["float_layers"].remove("head")
        metrics["error"] /= 3
        data["probe"]["bins"].reverse()
        data["machine"]["versions"]["onnxruntime"] = "1.0"

    edit_baseline(recipe, edit)
    text = str(check_recipe(recipe))
    assert "int8: onnxruntime/int8: head fell back to float" in text
    assert "outputs: onnxruntime/int8 moved away from the source model" in text
    assert "outputs: the seeded input changed" in text
    assert "packages changed since the baseline: onnxruntime 1.0 -> " in text


def test_lost_latency_fails_only_if_every_race_shows_it(recipe, monkeypatch):
    fake_timings(monkeypatch, 1.0, 1.0, 1.0)
    found = failures(recipe)
    assert list(found) == ["latency"]
    assert (
        "onnxruntime/fp32: 2.00x -> 1.00x the speed of the unoptimized export" in found["latency"]
    )
    remaining = fake_timings(monkeypatch, 1.0, 0.55)
    assert not failures(recipe)
    assert not remaining


def test_a_baseline_from_another_cpu_holds(recipe, monkeypatch):
    def edit(data):
        data["machine"] |= {"cpu": "another", "instruction_sets": ["amx_bf16"]}
        data["candidates"]["openvino/bf16"] = data["candidates"]["onnxruntime/fp32"]

    edit_baseline(recipe, edit)
    fake_timings(monkeypatch, 1.0)
    result = check_recipe(recipe)
    assert result.passed
    assert "onnxruntime/int8 is not gated" in str(result)


def test_a_candidate_that_is_no_longer_built_fails(recipe):
    recipe.write_text(RECIPE.replace("int8", "fp32"))
    assert failures(recipe) == {"candidates": "onnxruntime/int8 is no longer built\n"}


@pytest.mark.parametrize("content", [None, "<<<<<<< HEAD", '{"format": "hvexport-baseline"}'])
def test_a_missing_or_damaged_baseline_is_bad_input(recipe, content):
    path = recipe.with_suffix(".baseline.json")
    path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError, match="--update"):
        check_recipe(recipe)


def test_build_takes_a_recipe_and_options_override_it(recipe, tmp_path):
    from typer.testing import CliRunner

    from hvexport.cli import app

    arguments = ["build", recipe, "--precision=fp32", "--size=16", "-o", tmp_path / "out"]
    arguments += ["--replay", recipe.with_suffix(".baseline.json")]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    manifest = Bundle(tmp_path / "out").manifest
    assert [item.key for item in manifest.kept] == ["onnxruntime/fp32"]
    assert (manifest.inputs[0].shape, manifest.threads) == ((1, 3, 16, 16), 1)


def test_a_crash_stops_no_other_recipe(recipe, tmp_path, monkeypatch):
    recipe.write_text(RECIPE + "[check]\nlatency_loss = 1")
    (recipe.parent / "crash.py").write_text("import os\nos.kill(os.getpid(), 9)")
    (recipe.parent / "crash.toml").write_text('model = "crash.py:Net"')
    shutil.copy(recipe.with_suffix(".baseline.json"), recipe.parent / "crash.baseline.json")
    summary, junit = tmp_path / "summary.md", tmp_path / "new/junit.xml"
    summary.write_text("an earlier step\n")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    command = [sys.executable, "-m", "hvexport", "check", recipe.parent, "--junit", junit, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    crashed, passed = json.loads(done.stdout)["recipes"]
    assert "signal 9" in crashed["error"]
    assert passed["error"] is None
    totals = ElementTree.parse(junit).getroot().attrib
    assert (totals["tests"], totals["errors"], totals["failures"]) == ("2", "1", "0")
    assert summary.read_text().startswith("an earlier step\n\n## hvexport check: 1 error, 1 passed")


def test_a_misspelt_key_is_bad_usage_on_the_command_line(recipe):
    recipe.write_text(RECIPE + "tragets = []")
    command = [sys.executable, "-m", "hvexport", "check", recipe, "-q"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("did you mean targets?")) == (2, "", 1)


def test_an_unusable_recipe_among_usable_ones_is_bad_usage(recipe, monkeypatch):
    from typer.testing import CliRunner

    from hvexport.cli import app
    from hvexport.regression import api as check
    from hvexport.regression.results import RecipeResult

    (recipe.parent / "typo.toml").write_text(RECIPE + "tragets = []")
    apart = check._check_in_subprocess
    monkeypatch.setattr(
        check,
        "_check_in_subprocess",
        lambda p, u: RecipeResult(str(p)) if p == recipe else apart(p, u),
    )
    done = CliRunner().invoke(app, ["check", str(recipe.parent)])
    assert done.exit_code == 2 and "1 passed, 1 error" in done.output


def test_junit_never_replaces_another_file(recipe):
    with pytest.raises(InputError, match="not a JUnit report"):
        hvexport.check(recipe, junit=recipe)
    assert recipe.read_text() == RECIPE


def test_reordered_class_names_fail_and_new_weights_are_named(recipe):
    names = [f"class{index}" for index in range(40)]
    edit_baseline(recipe, lambda data: data.update(labels=names, weights_hash="0" * 64))
    recipe.write_text(RECIPE + f"labels = {names[::-1]}\n[check]\nsize_growth = 0.1")
    result = check_recipe(recipe)
    assert [item.text for item in result.failures] == [
        "the class names were reordered: class 0 was 'class0', and is now 'class39'"
    ]
    assert "note, weights: the weights' hash changed: 000000000000 -> " in str(result)


DETECTOR = """
import torch

class Net(torch.nn.Conv2d):
    def __init__(self, gain=1.0, flip=False):
        super().__init__(3, 6, 4, 4)
        self.gain, self.flip = gain, flip

    def forward(self, x):
        y = super().forward(x).flatten(2).transpose(1, 2)
        rows = torch.cat([5000 + 600 * y[..., :4], self.gain * (y[..., 4:] - 3).sigmoid()], 2)
        return rows, 1_000_000 + (-y if self.flip else y).argmax(2)
"""


def test_small_channels_and_integers_are_watched(tmp_path, monkeypatch, brief_benchmarks):
    (tmp_path / "net.py").write_text(DETECTOR)
    recipe, text = (
        tmp_path / "net.toml",
        RECIPE.replace("int8", "fp32") + "[check]\nlatency_loss = 1\n",
    )
    recipe.write_text(text)
    check_recipe(recipe, update=True)
    assert not failures(recipe)
    assert "output_0 moved" in failures(recipe, "[args]\ngain = 0.5")["outputs"]
    recipe.write_text(text)
    assert "output_1 moved" in failures(recipe, "[args]\nflip = true")["outputs"]


def test_a_busy_machine_gates_no_latency(recipe, monkeypatch, busy_machine):
    fake_timings(monkeypatch, 5.0, 5.0, 5.0)
    result = check_recipe(recipe)
    assert result.passed and not result.speedups and "latency was neither checked" in str(result)
