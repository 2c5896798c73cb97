"""The tuner's choice, with made-up timings, and the candidates that it keeps for other CPUs."""

import hybrids
import pytest

import hvexport
from hvexport.build import tuning
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.bench.timing import summarize

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


@pytest.mark.parametrize(
    ("rounds", "chosen"),
    [
        ([0.8] * 6, "layer"),
        ([1.2] * 6, "instance"),
        ([0.99] * 6, "instance"),  # too small a gain
        ([0.5, 0.5, 0.5, 0.5, 1.1, 1.1], "instance"),  # too seldom
    ],
)
def test_the_faster_configuration_is_kept(monkeypatch, tmp_path, rounds, chosen):
    """Only `norms = layer` has other times than 1 ms."""
    configs, open_variant = {}, tuning.Tuner._open

    def remember(tuner, variant, timed):
        session = open_variant(tuner, variant, timed)
        configs[session] = variant.config
        return session

    def made_up(calls, seconds, min_rounds=6):
        norms = {key: configs[call.func.__self__]["norms"] for key, call in calls.items()}
        times = {key: rounds if own == "layer" else [1.0] * 6 for key, own in norms.items()}
        return {key: summarize([[ms] for ms in own[:min_rounds]]) for key, own in times.items()}

    monkeypatch.setattr(tuning.Tuner, "_open", remember)
    monkeypatch.setattr(tuning, "time_interleaved", made_up)
    options = {"size": 32, "untrained": True, "targets": "onnxruntime", "precision": "fp32"}
    (kept,) = hvexport.build(hybrids.Hybrid(), tmp_path / "bundle", **options).manifest.kept
    assert (kept.tuning["norms"], kept.tuning["heads"]) == (chosen, "in place")


def test_openvino_keeps_what_other_cpus_want(monkeypatch, tmp_path, colour_images):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    monkeypatch.setattr(tuning.Tuner, "_fastest", lambda tuner, first, changes: first)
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
