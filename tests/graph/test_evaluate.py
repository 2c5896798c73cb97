from random import Random

import numpy as np
import pytest
from graphs import graph, inputs, run
from hypothesis import given, settings
from hypothesis import strategies as st
from random_graphs import random_graph

from hvexport.graph import evaluate
from hvexport.graph.evaluate import Evaluator
from hvexport.runtime.backends.session import Session
from hvexport.runtime.tasks.output_error import relative_error


@pytest.fixture(autouse=True, scope="module")
def short_stages():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluate, "_FEWEST_NODES", 1)
        yield


def named(model, *names):
    made = (value for node in model.graph for value in node.outputs)
    values = {v.name: v for v in (*model.graph.inputs, *model.graph.initializers.values(), *made)}
    return [values[name] for name in names]


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_stages_compute_what_the_whole_graph_does(seed):
    model = random_graph(Random(seed))
    feeds = inputs(model)
    got, expected = Evaluator(model, model.graph.outputs)(feeds), run(model, feeds).values()
    assert max(map(relative_error, got, expected, strict=True)) < 1e-6


def test_any_value_can_be_read_across_branches_and_sequences():
    model = graph(
        """(float[2,4] x) => (float[2,4] y) {
        a = Mul(x, w)
        pieces = SplitToSequence<axis=0>(a)
        b = Neg(x)
        c = ConcatFromSequence<axis=0>(pieces)
        top = ReduceMax<keepdims=0>(w)
        yes = Equal(top, top)
        d = Abs(b)
        y = If(yes) <
            then_branch = t () => (float[2,4] u) { u = Sub(c, d) },
            else_branch = e () => (float[2,4] v) { v = Add(a, w) }> }""",
        w=np.arange(4.0),
    )
    (x,), values = inputs(model).values(), named(model, "y", "x", "w", "a", "y")
    w = np.arange(4, dtype=np.float32)
    expected = [x * w - abs(x), x, w, x * w, x * w - abs(x)]
    for got, right in zip(Evaluator(model, values)({"x": x}), expected, strict=True):
        np.testing.assert_array_equal(got, right)
    shapes = Evaluator(model, values, shapes_only=True)({"x": x})
    assert [tuple(shape) for shape in shapes] == [right.shape for right in expected]


def test_a_changed_input_reruns_only_the_stages_that_it_reaches(monkeypatch):
    model = graph(
        """(float[4] x, float[4] late) => (float[4] y, float[4] early) {
        a = Neg(x)
        early = Abs(a)
        b = Add(early, late)
        y = Neg(b) }"""
    )
    feeds, evaluator = inputs(model), Evaluator(model, model.graph.outputs)
    state, ran, real = evaluator.state(feeds), [], Session.run
    monkeypatch.setattr(Session, "run", lambda own, x: ran.extend(own.output_names) or real(own, x))
    y, early = evaluator.values(evaluator.state({"late": np.ones(4, np.float32)}, state))
    assert ran == ["b", "y"]
    np.testing.assert_array_equal(early, abs(feeds["x"]))
    np.testing.assert_array_equal(y, -(early + 1))
    np.testing.assert_array_equal(evaluator.values(state)[0], -(early + feeds["late"]))
