import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvexport import InputError
from hvexport.runtime.metrics import Budget, Comparison, judge, paired_interval, relative_error

SCORES = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)


def close_calls(flipped):
    scores = np.tile(np.float32([1.0, 0.99]), (100, 1))
    scores[:flipped] = scores[:flipped, ::-1]
    return {"y": scores}


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.05), ("bf16", 0.05), ("int8", 0.2)]
)
def test_each_precision_has_its_tolerance(precision, limit):
    for factor, passed in ((0.9, True), (1.1, False)):
        got = {"y": SCORES * (1 + factor * limit)}
        assert judge(got, {"y": SCORES}, precision, Budget()).passed == passed


@pytest.mark.parametrize(
    ("got", "reason"),
    [
        ({"y": np.where(SCORES > 2, np.nan, SCORES)}, "NaN"),
        ({"y": SCORES[:1]}, "shape"),
        ({}, "missing"),
    ],
)
def test_broken_outputs_fail(got, reason):
    accuracy = judge(got, {"y": SCORES}, "int8", Budget())
    assert reason in accuracy.failures[0]
    assert (accuracy.error, accuracy.agreement) == (math.inf, None)


def test_a_small_output_cannot_hide_behind_a_large_one():
    expected = {"map": np.full((2, 4, 8, 8), 1e3), "depth": np.ones((2, 1))}
    accuracy = judge({**expected, "depth": np.zeros((2, 1))}, expected, "int8", Budget())
    assert accuracy.errors == {"map": 0, "depth": 1}
    assert not accuracy.passed
    assert accuracy.agreement is None


def test_masks_and_zeros():
    masked = np.array([1.0, -np.inf])
    assert relative_error(masked, masked) == 0
    assert relative_error(np.array([1.0, 0.0]), masked) == math.inf
    assert relative_error(np.zeros(3), np.zeros(3)) == 0


@pytest.mark.parametrize(("flipped", "passed"), [(3, True), (4, False)])
def test_agreement_limit(flipped, passed):
    assert judge(close_calls(flipped), close_calls(0), "int8", Budget()).passed == passed


@pytest.mark.parametrize(("flipped", "passed"), [(1, True), (2, False)])
def test_top1_loss_limit(flipped, passed):
    accuracy = judge(close_calls(flipped), close_calls(0), "int8", Budget(), labels=[0] * 100)
    assert (accuracy.passed, accuracy.reference_top1) == (passed, 1)
    assert accuracy.top1_loss_interval[0] < flipped / 100 < accuracy.top1_loss_interval[1]


def test_no_top1_without_classes():
    outputs = close_calls(0)
    accuracy = judge(outputs, outputs, "int8", Budget(), labels=[0] * 100, classes=False)
    assert accuracy.top1 is accuracy.agreement is None


@given(st.integers(1, 99))
def test_batches_add_up_to_the_whole(cut):
    got, labels = SCORES + 0.1 * SCORES[::-1], np.arange(100) % 5
    comparison = Comparison()
    for part in (slice(cut), slice(cut, None)):
        comparison.add({"y": got[part]}, {"y": SCORES[part]}, labels[part])
    parts = comparison.verdict("int8", Budget())
    whole = judge({"y": got}, {"y": SCORES}, "int8", Budget(), labels=labels)
    assert parts.error == pytest.approx(whole.error)
    assert (parts.samples, parts.agreement, parts.top1) == (100, whole.agreement, whole.top1)


def test_the_paired_interval_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(400, [0.03, 0.01, 0.96], 2000)
    intervals = [paired_interval(lost, won, 400) for lost, won, _ in draws]
    assert 0.94 <= np.mean([low <= 0.02 <= high for low, high in intervals]) <= 0.98


def test_a_budget_in_percent_is_refused():
    assert Budget().min_samples == 34
    with pytest.raises(InputError, match="fraction"):
        Budget(min_agreement=97)
