"""Recognising each task, and damage that one norm over the outputs would pass."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvexport.runtime.tasks.base import ModelDescription, Task
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.comparison import Comparison, compare_outputs
from hvexport.runtime.tasks.multilabel import mean_average_precision
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.tasks.registry import choose_task, task_from_record, task_record


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def uniform(*shape, seed=0):
    return np.random.default_rng(seed).uniform(size=shape).astype(np.float32)


def task_of(outputs, name=None, labels=(), batch=1):
    task = choose_task(ModelDescription(outputs, lambda _: outputs, batch, labels, False), name)
    assert task_from_record(task_record(task)) == task
    return task


def validated(task, got, expected):
    """Each of the two is a list of one image's outputs."""
    comparison = Comparison(task, with_metrics=True, exact=False)
    for pair in zip(got, expected, strict=True):
        comparison.add(*pair)
    return comparison.result("int8", Budget())


def images(name, array):
    return [{name: row[None]} for row in array]


def yolo(classes):
    return np.concatenate([640 * uniform(1, 2100, 4), uniform(1, 2100, classes)], 2)


EMPTY = {"a": np.zeros((0, 4), "f"), "b": np.zeros(0, "f"), "c": np.zeros(0, "i8")}
NO_OBJECT = normal(1, 100, 92) + 9 * (np.arange(92) == 91)
ROWS = np.concatenate([yolo(1)[:, :300], np.ones((1, 300, 1), "f")], 2)


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ({"logits": normal(1, 10)}, {"name": "classification", "classes": 10}),
        ({"output": normal(1, 64) / np.linalg.norm(normal(1, 64))}, {"name": "embedding"}),
        ({"pooler_output": normal(1, 64), "hidden": normal(1, 5, 64)}, {"name": "embedding"}),
        ({"out": normal(1, 21, 8, 8), "aux": normal(1, 21, 8, 8)}, {"classes": 21}),
        ({"output": np.zeros((1, 8, 8), "i8")}, {"name": "segmentation", "classes": None}),
        ({"output": normal(1, 17, 8, 8)}, {"name": "tensor"}),  # heat maps, or features
        ({"class_logits": normal(1, 9, 5), "mask_logits": normal(1, 9, 8, 8)}, {"name": "tensor"}),
        ({"output": normal(1, 197, 192)}, {"name": "tensor"}),
        (
            {"logits": NO_OBJECT, "pred_boxes": uniform(1, 100, 4)},
            {"activation": "softmax", "classes": 91, "box_format": "cxcywh", "nms_iou": None},
        ),
        ({"a": uniform(1, 300, 4), "b": normal(1, 300, 80)}, {"activation": "sigmoid"}),
        (
            {"a": uniform(1, 9, 4), "b": normal(1, 9, 2) - np.array([8, 5])},
            {"activation": "sigmoid"},
        ),
        ({"output": yolo(80).swapaxes(1, 2)}, {"classes": 80, "objectness": False}),
        ({"output": yolo(81)}, {"classes": 80, "objectness": True, "normalized": False}),
        ({"output": ROWS}, {"layout": "rows"}),
        (EMPTY, {"layout": "lists", "names": (("a", "b", "c"),)}),
        ({"dets": ROWS[..., :5], "labels": np.ones((1, 300), "i8")}, {"layout": "lists"}),
    ],
)
def test_the_task_is_read_from_the_outputs(outputs, expected):
    task = task_of(outputs)
    assert {name: getattr(task, name) for name in expected} == expected


@pytest.mark.parametrize("as_label_map", [False, True])
def test_a_small_class_cannot_vanish_among_many(as_label_map):
    labels = np.tile(np.arange(64) // 2, (6, 64, 1))
    labels[:, :4, :4] = 32
    expected = 4 * np.eye(33, dtype="f")[labels].transpose(0, 3, 1, 2)
    expected[:, 0, :4, :4] = 3.9
    got = expected.copy()
    got[:, 32] *= 0.9
    assert relative_error(got, expected) < 0.01
    pair = [images("output", x.argmax(1) if as_label_map else x) for x in (got, expected)]
    accuracy = validated(task_of(pair[0][0], "segmentation"), *pair)
    assert accuracy.agreement > 0.99 and accuracy.iou > 0.9
    assert accuracy.failures == ["IoU of class 32 is 0.0%, under 40.0%"]


def test_one_channel_is_a_mask_of_two_classes():
    expected = 0.45 + uniform(4, 1, 16, 16) / 10
    task = task_of({"output": expected[:1]}, "segmentation")
    assert (task.classes, task.threshold) == (2, 0.5)
    assert (
        validated(task, images("output", expected + 0.01), images("output", expected)).agreement
        < 0.95
    )


def listed(seed, count=12):
    corners = 500 * uniform(count, 2, seed=seed)
    scores = np.linspace(0.95, 0.06, count, dtype="f")
    boxes = np.hstack([corners, corners + 20])
    return {
        "boxes": boxes,
        "scores": scores,
        "labels": np.arange(count),
        "masks": uniform(count, 8),
    }


def test_boxes_match_in_any_order_and_a_faint_extra_one_is_no_failure():
    expected = [listed(seed) for seed in range(8)]
    got = [{name: x[::-1][n % 2 :] for name, x in own.items()} for n, own in enumerate(expected)]
    accuracy = validated(task_of(expected[0]), got, expected)
    assert accuracy.passed and accuracy.agreement == 1 and accuracy.error < 1e-6
    assert not validated(task_of(expected[0]), [listed(0, 0)] * 8, expected).passed


def test_lost_boxes_fail_without_real_images_too():
    comparison = Comparison(task_of(listed(0)), exact=False)
    comparison.add({name: x[8:] for name, x in listed(0).items()}, listed(0))
    assert "unmatched" in comparison.result("int8", Budget()).failures[0]


def test_small_boxes_cannot_shift():
    expected = [listed(seed) for seed in range(8)]
    got = [own | {"boxes": own["boxes"] + 2} for own in expected]
    assert relative_error(got[0]["boxes"], expected[0]["boxes"]) < 0.01
    (failure,) = validated(task_of(expected[0]), got, expected).failures
    assert failure.startswith("mean IoU with the reference is 68.1%")


def test_a_few_queries_cannot_lose_their_objects():
    expected = {"logits": NO_OBJECT.copy(), "pred_boxes": uniform(1, 100, 4)}
    expected["logits"][0, :3, 7] = 12
    got = expected | {"logits": np.where(expected["logits"] == 12, 5, expected["logits"])}
    assert relative_error(got["logits"], expected["logits"]) < 0.1
    accuracy = validated(task_of(expected), [got], [expected])
    assert accuracy.missed_boxes == 3 and accuracy.failures == [
        "box agreement is 0.0%, under 95.0%"
    ]


@given(st.permutations(range(12)), st.integers(1, 12))
def test_queries_are_compared_in_any_order(order, distinct):
    rows = np.arange(12) % distinct
    expected = {"logits": normal(2, 12, 5)[:, rows], "pred_boxes": uniform(2, 12, 4)[:, rows]}
    task = task_of(expected, batch=2)
    got = task.reorder({name: x[:, order] for name, x in expected.items()}, expected)
    assert all(np.array_equal(got[name], expected[name]) for name in expected)


def test_boxes_cannot_change_their_order_without_their_scores():
    expected = {"logits": normal(1, 12, 5), "pred_boxes": uniform(1, 12, 4)}
    task, got = task_of(expected), expected | {"pred_boxes": expected["pred_boxes"][:, ::-1]}
    for precision in ("fp32", "int8"):
        found = compare_outputs(task.reorder(got, expected), expected, precision, Budget(), task)
        assert not found.passed


@pytest.mark.parametrize(("moved", "passes"), [(slice(6, None), True), (slice(3), False)])
def test_only_unused_queries_may_move(moved, passes):
    expected = {"logits": normal(1, 12, 5) - 8, "pred_boxes": uniform(1, 12, 4) / 4}
    expected["logits"][0, :3, 0] = 3
    task, got = task_of(expected), {name: x.copy() for name, x in expected.items()}
    got["pred_boxes"][0, moved, :2] += 0.6
    assert compare_outputs(got, expected, "int8", Budget(), task).passed == passes


@pytest.mark.parametrize("name", ["logits", "pred_boxes"])
def test_a_nan_cannot_hide_in_an_unused_query(name):
    expected = {"logits": normal(1, 12, 5) - 8, "pred_boxes": uniform(1, 12, 4) / 4}
    expected["logits"][0, :3, 0] = 3
    task, got = task_of(expected), {name: x.copy() for name, x in expected.items()}
    got["pred_boxes"][0, -1, :2] += 0.6
    got[name][0, -1, 0] = np.nan
    assert "NaN" in "".join(compare_outputs(got, expected, "int8", Budget(), task).failures)


def test_embeddings_keep_their_neighbours_and_not_their_largest_value():
    expected, task = normal(100, 384), task_of({"output": normal(1, 384)}, "embedding")
    good = expected + 0.06 * normal(100, 384, seed=1)
    assert (good.argmax(1) == expected.argmax(1)).mean() < 0.97
    assert validated(task, images("output", good), images("output", expected)).passed
    shuffled = 20 + expected + normal(100, 384, seed=2)
    assert relative_error(shuffled, 20 + expected) < 0.06
    accuracy = validated(task, images("output", shuffled), images("output", 20 + expected))
    assert accuracy.cosine > 0.99 and accuracy.failures[0].startswith("neighbour agreement")


def test_a_rare_label_cannot_vanish():
    expected = normal(100, 20) - 8
    expected[:, 0], expected[:4, 5] = 6, 1
    got = np.where(expected == 1, -1, expected)
    assert relative_error(got, expected) < 0.02 and (got.argmax(1) == expected.argmax(1)).all()
    pair = images("output", got), images("output", expected)
    (failure,) = validated(task_of(pair[0][0], "multilabel"), *pair).failures
    assert failure.startswith("agreement on the images that have label 5 is 0.0%")


def test_average_precision():
    scores = np.array([[0.9, 0.5, 0.1], [0.8, 0.5, 0.2], [0.7, 0.5, 0.3], [0.1, 0.5, 0.4]])
    truths = np.array([[1, 1, 0], [0, 0, 0], [1, 0, 0], [0, 0, 0]], bool)
    assert mean_average_precision(scores, truths) == pytest.approx(((1 + 2 / 3) / 2 + 1 / 4) / 2)


def test_the_users_metric_sees_what_the_norm_does_not():
    def peaks_kept(outputs, reference):
        return outputs["y"].argmax() == reference["y"].argmax()

    expected = images("y", uniform(10, 1, 30, 30))
    got = [{"y": np.minimum(own["y"], 0.98)} for own in expected]
    assert validated(Task(), got, expected).passed
    assert "peaks_kept is 0" in validated(Task().with_metric(peaks_kept), got, expected).failures[0]
