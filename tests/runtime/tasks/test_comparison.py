import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvexport import InputError
from hvexport.runtime.tasks.base import Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.classification import Classification, paired_interval
from hvexport.runtime.tasks.comparison import Comparison, compare_outputs
from hvexport.runtime.tasks.output_error import relative_error

CLASSES = Classification(("y",), 5)
SCORES = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)


def close_calls(flipped):
    scores = np.tile(np.float32([1.0, 0.99]), (100, 1))
    scores[:flipped] = scores[:flipped, ::-1]
    return {"y": scores}


def warning(accuracy):
    return CLASSES.sample_size_warning(accuracy.metrics, accuracy.samples, Budget())


def classified(got, expected, labels=None, classes=True):
    comparison = Comparison(CLASSES, classes)
    comparison.add(got, expected, None if labels is None else np.array(labels), len(expected["y"]))
    return comparison.result("int8", Budget())


@pytest.mark.parametrize(
    ("precision", "limit"), [("fp32", 1e-4), ("fp16", 0.05), ("bf16", 0.05), ("int8", 0.2)]
)
def test_each_precision_has_its_tolerance(precision, limit):
    for factor, passed in ((0.9, True), (1.1, False)):
        got = {"y": SCORES * (1 + factor * limit)}
        assert compare_outputs(got, {"y": SCORES}, precision, Budget(), CLASSES).passed == passed


@pytest.mark.parametrize(
    ("got", "reason"),
    [
        ({"y": np.where(SCORES > 2, np.nan, SCORES)}, "NaN"),
        ({"y": SCORES[:1]}, "shape"),
        ({}, "missing"),
    ],
)
def test_broken_outputs_fail(got, reason):
    accuracy = compare_outputs(got, {"y": SCORES}, "int8", Budget(), CLASSES)
    assert reason in accuracy.failures[0]
    assert (accuracy.error, accuracy.agreement) == (math.inf, None)


def test_a_small_output_cannot_hide_behind_a_large_one():
    expected = {"map": np.full((2, 4, 8, 8), 1e3), "depth": np.ones((2, 1))}
    accuracy = compare_outputs(
        {**expected, "depth": np.zeros((2, 1))}, expected, "int8", Budget(), Task()
    )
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
    assert classified(close_calls(flipped), close_calls(0)).passed == passed


@pytest.mark.parametrize(("flipped", "passed"), [(1, True), (2, False)])
def test_top1_loss_limit(flipped, passed):
    accuracy = classified(close_calls(flipped), close_calls(0), labels=[0] * 100)
    assert (accuracy.passed, accuracy.reference_top1) == (passed, 1)
    assert accuracy.top1_loss_interval[0] < flipped / 100 < accuracy.top1_loss_interval[1]


def test_no_top1_without_classes():
    outputs = close_calls(0)
    accuracy = classified(outputs, outputs, labels=[0] * 100, classes=False)
    assert accuracy.top1 is accuracy.agreement is None


@given(st.integers(1, 99))
def test_batches_add_up_to_the_whole(cut):
    got, labels = SCORES + 0.1 * SCORES[::-1], np.arange(100) % 5
    comparison = Comparison(CLASSES, True)
    for part in (slice(cut), slice(cut, None)):
        comparison.add({"y": got[part]}, {"y": SCORES[part]}, labels[part], len(got[part]))
    parts = comparison.result("int8", Budget())
    whole = classified({"y": got}, {"y": SCORES}, labels=labels)
    assert parts.error == pytest.approx(whole.error)
    assert (parts.samples, parts.agreement, parts.top1) == (100, whole.agreement, whole.top1)


def test_the_paired_interval_covers_the_truth():
    draws = np.random.default_rng(0).multinomial(400, [0.03, 0.01, 0.96], 2000)
    intervals = [paired_interval(lost, won, 400) for lost, won, _ in draws]
    assert 0.94 <= np.mean([low <= 0.02 <= high for low, high in intervals]) <= 0.98


def test_a_budget_in_percent_is_refused():
    assert CLASSES.min_samples(Budget()) == 34
    with pytest.raises(InputError, match="fraction"):
        Budget(min_agreement=97)


@pytest.mark.parametrize(("flipped", "passed"), [(1, True), (2, False)])
def test_one_changed_answer_never_fails_alone(flipped, passed):
    got, expected = ({"y": close_calls(n)["y"][:20]} for n in (flipped, 0))
    accuracy = classified(got, expected, labels=[0] * 20)
    assert len(accuracy.failures) == (0 if passed else 2)
    assert "20 images are too few" in warning(accuracy)
    assert warning(classified(close_calls(1), close_calls(0), [0] * 100)) is None


def error_of(got, expected, precision="int8"):
    return compare_outputs({"y": got}, {"y": expected}, precision, Budget(), Task())


@given(
    offset=st.sampled_from([37, -37, 1e3]), shape=st.sampled_from([(50,), (50, 1), (9, 2, 4, 4)])
)
def test_a_constant_offset_hides_nothing(offset, shape):
    values, noise = np.random.default_rng(0).normal(size=(2, *shape))
    for size in (0.05, 0.5):
        found = error_of(values + offset + size * noise, values + offset)
        assert found.error == pytest.approx(error_of(values + size * noise, values).error)
        assert found.passed == (size < 0.2)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("classes", [1, 80])
@pytest.mark.parametrize("axis", [1, 2])
def test_boxes_do_not_drown_the_scores_beside_them(precision, classes, axis):
    random = np.random.default_rng(0)
    rows = [random.uniform(0, 640, (2, 300, 4)), random.uniform(size=(2, 300, classes)) ** 200]
    expected = np.moveaxis(np.concatenate(rows, 2), 2, axis)
    zeroed = np.moveaxis(np.concatenate([rows[0], 0 * rows[1]], 2), 2, axis)
    assert not error_of(zeroed, expected, precision).passed
    assert error_of(expected.astype(np.float32), expected, precision).passed


@pytest.mark.parametrize("channels", [8, 256])
@pytest.mark.parametrize(("precision", "noise"), [("fp32", 1e-6), ("int8", 0.03)])
def test_dead_channels_fail_no_good_file(channels, precision, noise):
    random = np.random.default_rng(0)
    before = random.normal(size=(20, channels, 8, 8))
    before[:, :3] -= np.reshape([50, 3.2, 2.5], (3, 1, 1))
    got = (before + noise * random.normal(size=before.shape)).clip(0)
    got[:, 0] += noise / 10
    assert error_of(got, before.clip(0), precision).passed
    got[:, 0] = 5
    assert not error_of(got, before.clip(0), precision).passed


@pytest.mark.parametrize(("wrong", "passed"), [(2, True), (4, False)])
def test_integers_count_by_the_share_that_differs(wrong, passed):
    expected = np.full((1, 10, 10), 140)
    got = expected + (np.arange(100) < wrong).reshape(1, 10, 10)
    accuracy = error_of(got, expected)
    assert (accuracy.error, accuracy.passed) == (wrong / 100, passed)
    assert not error_of(got, expected, "fp32").passed
