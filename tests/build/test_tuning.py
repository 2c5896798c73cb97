"""The tuner's choice, with made-up timings."""

import hybrids
import pytest

import hvexport
from hvexport.build import tuning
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

    def made_up(calls, seconds):
        norms = {key: configs[call.func.__self__]["norms"] for key, call in calls.items()}
        times = {key: rounds if own == "layer" else [1.0] * 6 for key, own in norms.items()}
        return {key: summarize([[ms] for ms in own]) for key, own in times.items()}

    monkeypatch.setattr(tuning.Tuner, "_open", remember)
    monkeypatch.setattr(tuning, "time_interleaved", made_up)
    options = {"size": 32, "untrained": True, "targets": "onnxruntime", "precision": "fp32"}
    (kept,) = hvexport.build(hybrids.Hybrid(), tmp_path / "bundle", **options).manifest.kept
    assert (kept.tuning["norms"], kept.tuning["heads"]) == (chosen, "in place")
