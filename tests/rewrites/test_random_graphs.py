"""The whole pipeline, and each target's forms, on programs that nobody wrote them for."""

from random import Random

from graphs import assert_same
from hypothesis import example, given, settings
from hypothesis import strategies as st
from random_graphs import random_graph

from hvexport.graph.statistics import GraphStatistics
from hvexport.rewrites.pipeline import apply_rewrite, pipeline
from hvexport.targets.registry import TARGETS


def check(seed):
    random = Random(seed)
    model = random_graph(random)
    portable = model.clone()
    for step in pipeline():
        apply_rewrite(portable, step)
    assert_same(model, portable)
    assert GraphStatistics.of(portable).rank <= 5
    for target in (TARGETS["onnxruntime"], TARGETS["openvino"]):
        form = {
            parameter: random.choice(values)
            for parameter, values in target.tuning_parameters("fp32").items()
        }
        lowered = portable.clone()
        target.lower(lowered, form, {})
        assert_same(model, lowered, target.name, target.settings("fp32", form))
    TARGETS["tensorrt"].lower(portable, {}, {})
    assert_same(model, portable)


@settings(max_examples=120)
@given(st.integers(0, 2**32))
@example(761938063)  # a ConstantOfShape of rank 6, with a dynamic batch
def test_rewritten_and_lowered_graphs_compute_the_same(seed):
    check(seed)
