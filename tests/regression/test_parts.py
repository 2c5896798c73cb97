from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hvexport
from hvexport import InputError
from hvexport.export.fingerprint import Fingerprint
from hvexport.regression.junit import write_junit
from hvexport.regression.latency import baseline_speedups, speedups
from hvexport.regression.results import CheckReport, Difference, RecipeResult
from hvexport.runtime.bench.timing import Speedup, summarize
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.tasks.output_error import relative_error


@given(st.integers(1, 5000), st.integers(0, 99), st.booleans())
def test_a_fingerprint_measures_a_change_to_within_a_factor_of_two(size, seed, one_value):
    random = np.random.default_rng(seed)
    before = random.standard_normal(size) + 3
    after = before + 0.01 * (np.arange(size) == seed % size if one_value else random.random(size))
    distance = Fingerprint.of(before).distance(Fingerprint.of(after))
    assert 0.5 < distance / relative_error(after, before) < 2


def test_a_burst_of_noise_is_no_loss_of_speed():
    def measured(rounds):
        plain = Candidate(
            "plain", "openvino", "fp32", role="unoptimized", latency=summarize([[10.0] * 5] * 6)
        )
        own = Candidate("fp32", "openvino", "fp32", latency=summarize([[ms] * 5 for ms in rounds]))
        return speedups(SimpleNamespace(candidates=[plain, own], kept=[own], busy=False))[
            "openvino/fp32"
        ]

    assert not measured([5, 20, 20, 20, 20, 5]).is_below(1.6)
    assert measured([7, 20, 7, 7, 7, 7]).is_below(1.6)


def test_a_baseline_records_the_quieter_race():
    quiet, noisy = {"a": Speedup(1.5, 1.52, 1, 5)}, {"a": Speedup(3.0, 2.0, 1, 5)}
    assert baseline_speedups(noisy, lambda: quiet) == baseline_speedups(quiet, None) == {"a": 1.5}


@given(st.integers(1, 9), st.integers(1, 5))
def test_shards_take_each_recipe_once_in_any_order(monkeypatch, count, shards):
    monkeypatch.setattr(
        "hvexport.regression.api._check_in_subprocess", lambda path, _: RecipeResult(str(path))
    )
    names = [f"{number}.toml" for number in range(count)]
    reports = [
        hvexport.check(names[:: (-1) ** i] + names[:1], shard=f"{i + 1}/{shards}")
        for i in range(shards)
    ]
    assert sorted(result.recipe for report in reports for result in report.recipes) == names
    assert all(report.passed for report in reports)


@pytest.mark.parametrize("shard", ["0/2", "3/2", "1", "a/b", "1/0"])
def test_a_shard_that_does_not_exist_is_refused(shard):
    with pytest.raises(InputError, match="I/N"):
        hvexport.check("net.toml", shard=shard)


def test_users_text_stays_text(tmp_path):
    text = "<img src=x> | [a](b) ]]> \x1b[2J\x00\udcff\n::error::boom"
    report = CheckReport([RecipeResult(text, [Difference("nodes", text)])])
    write_junit(report, tmp_path / "junit.xml")
    case = ElementTree.parse(tmp_path / "junit.xml").find("testsuite/testcase")
    assert case.get("name").startswith("<img src=x> | [a](b) ]]>")
    assert case.find("failure").get("message").startswith("nodes: <img")
    markdown = report.markdown()
    assert not any(part in markdown for part in ("<img", "[a](", "\x1b", "\n::"))
    assert "&gt; \\| " in markdown
    assert not any(line.strip().startswith("::") for line in str(report).splitlines())
