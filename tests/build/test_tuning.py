"""The tuner's choice, with made-up timings, and the candidates that it keeps for other CPUs."""

import hybrids
import pytest

import hvexport
from hvexport.build import search
from hvexport.export.portable import Portable
from hvexport.graph.layers import layers
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.bench.timing import summarize

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


@pytest.fixture
def tuned(monkeypatch, tmp_path):
    """Builds FP32 with `rounds(config)` as each config's times, and returns the chosen config."""
    configs, open_variants = {}, search.TimedSearch._open

    def remember(*arguments):
        opened = open_variants(*arguments)
        configs.update({own.session: own.variant.config for own in opened})
        return opened

    def build(rounds, effort="high"):
        def made_up(calls, seconds, min_rounds=6):
            times = {key: rounds(configs[call.func.__self__]) for key, call in calls.items()}
            return {key: summarize([[ms] for ms in own[:min_rounds]]) for key, own in times.items()}

        monkeypatch.setattr(search, "time_interleaved", made_up)
        options = {"size": 32, "untrained": True, "targets": "onnxruntime", "precision": "fp32"}
        built = hvexport.build(hybrids.Hybrid(), tmp_path / "bundle", effort=effort, **options)
        (kept,) = built.manifest.kept
        return kept.tuning

    monkeypatch.setattr(search.TimedSearch, "_open", remember)
    return build


@pytest.mark.parametrize(
    ("rounds", "chosen"),
    [
        ([0.8] * 6, "layer"),
        ([1.2] * 6, "instance"),
        ([0.99] * 6, "instance"),  # too small a gain
        ([0.5, 0.5, 0.5, 0.5, 1.1, 1.1], "instance"),  # too seldom
    ],
)
def test_the_faster_configuration_is_kept(tuned, rounds, chosen):
    found = tuned(lambda config: rounds if config["norms"] == "layer" else [1.0] * 6)
    assert (found["norms"], found["heads"]) == (chosen, "in place")


@pytest.mark.parametrize("at_once", [1, 6])
def test_gains_add_up_however_many_changes_are_timed_at_once(monkeypatch, tuned, at_once):
    def rounds(config):
        return [1 - 0.2 * (config["norms"] == "layer") - 0.1 * (config["heads"] == "moved")] * 6

    monkeypatch.setattr(search, "sessions_at_once", lambda portable: at_once)
    found = tuned(rounds)
    assert (found["norms"], found["heads"]) == ("layer", "moved")


def test_a_value_that_seldom_wins_needs_a_high_effort(tuned):
    def rounds(config):
        return [1 - 0.2 * (config["norms"] == "layer") - 0.1 * (config["heads"] == "moved")] * 6

    found = tuned(rounds, "normal")
    assert (found["norms"], found["heads"]) == ("instance", "moved")


def test_a_faster_graph_with_wrong_results_is_not_kept(monkeypatch, tuned):
    unoptimized = Portable.unoptimized

    def damaged(portable):
        layer = next(layers((model := unoptimized(portable)).graph))
        layer.update(weight=layer.weight * 1.5)
        return model

    monkeypatch.setattr(Portable, "unoptimized", damaged)
    found = tuned(lambda config: [0.5 if config["graph"] == "plain" else 1.0] * 6)
    assert found["graph"] == "lowered"


def test_openvino_keeps_what_other_cpus_want(monkeypatch, tmp_path, colour_images):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setattr(search.TimedSearch, "fastest", lambda own, first, changes: None)
    built = hvexport.build(hybrids.trained(), tmp_path / "a", targets="openvino", **colour_images)
    kept = {item.name: item for item in built.manifest.kept}
    assert set(kept) == {"fp32", "fp16", "int8", "int8-matmul"}
    assert [kept[name].tuning["linears"] for name in ("int8", "int8-matmul")] == ["conv", "matmul"]
    assert built.manifest.selected["openvino"].candidate in ("fp32", "int8")
    assert all(item.accuracy.passed for item in kept.values())

    model = hvexport.load(built, candidate="int8")
    session = open_session("openvino", built.path / "openvino/int8.xml", threads=1, profile=True)
    feeds = {session.input_names[0]: model.preprocess(colour_images["val"] / "red/0.png")}
    assert {k.op for k in session.profile(feeds) if k.precision == "int8"}.isdisjoint(
        {"FullyConnected", "MatMul"}
    )
    timed = hvexport.bench(built, seconds=0).measurements
    assert {item.candidate for item in timed if item.latency} >= {"fp32", "int8", "int8-matmul"}
