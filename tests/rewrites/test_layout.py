import numpy as np
import pytest
from graphs import assert_same, graph, ops, rewritten
from hypothesis import given
from hypothesis import strategies as st

from hvexport.graph.statistics import GraphStatistics
from hvexport.rewrites.hoist_rows import hoist_rows
from hvexport.rewrites.join_transposes import join_transposes
from hvexport.rewrites.layout import LayoutStyle, choose_layout
from hvexport.rewrites.layout.permutation import steps
from hvexport.rewrites.merge_into_gathers import merge_into_gathers


def windows(side, batch=1, middle="m = Softmax(w)"):
    count = side // 4
    return graph(
        f"""(float[{batch},{side},{side},8] x) => (float[{batch},{side},{side},8] y) {{
        a = Reshape(x, cut)
        b = Transpose<perm=[0,1,3,2,4,5]>(a)
        w = Reshape(b, tokens)
        {middle}
        c = Reshape(m, uncut)
        d = Transpose<perm=[0,1,3,2,4,5]>(c)
        y = Reshape(d, whole) }}""",
        cut=[-1, count, 4, count, 4, 8],
        tokens=[-1, 16, 8],
        uncut=[-1, count, count, 4, 4, 8],
        whole=[-1, side, side, 8],
    )


ATTEND = """k = Transpose<perm=[0,2,1]>(w)
    s = MatMul(w, k)
    p = Softmax(s)
    m = MatMul(p, w)"""


@pytest.mark.parametrize("batch", [1, 2, "batch"])
def test_windows_cancel_around_what_treats_tokens_alone(batch):
    assert ops(rewritten(windows(8, batch), choose_layout)) == ["Softmax"]


@pytest.mark.parametrize("batch", [1, "batch"])
def test_windows_for_attention_are_cut_once_at_low_rank(batch):
    after = rewritten(windows(8, batch, ATTEND), choose_layout)
    assert ops(after) == ["Transpose", "Transpose", "MatMul", "Softmax", "MatMul", "Transpose"]
    assert GraphStatistics.of(after).rank == 4


def test_a_map_of_one_window_is_not_moved():
    after = rewritten(windows(4, 1, ATTEND), choose_layout)
    assert ops(after) == ["Transpose", "MatMul", "Softmax", "MatMul"]  # the keys' own swap


BETWEEN_TOKENS = """(float[1,6,6,8] x) => (float[1,?,?,16] y) {{
    a = Transpose<perm=[0,3,1,2]>(x)
    b = Conv<{attributes}>(a, w, bias)
    y = Transpose<perm=[0,2,3,1]>(b) }}"""


@pytest.mark.parametrize(
    ("kernel", "attributes", "expected"),
    [
        (1, "group=1", ["MatMul", "Add"]),
        (2, "strides=[2,2]", ["Transpose", "MatMul", "Add"]),
        (3, "pads=[1,1,1,1]", ["Transpose", "Conv", "Transpose"]),
    ],
)
def test_convolutions_that_tile_become_matmuls(kernel, attributes, expected):
    model = graph(
        BETWEEN_TOKENS.format(attributes=attributes), w=(16, 8, kernel, kernel), bias=(16,)
    )
    assert ops(rewritten(model, lambda m: choose_layout(m, LayoutStyle("matmul")))) == expected


def test_a_residual_stream_that_starts_as_a_map_becomes_tokens_once():
    model = graph(
        """(float[1,8,20] x) => (float[1,20,8] y) {
        s0 = Transpose<perm=[0,2,1]>(x)
        a = MatMul(s0, w) \n s1 = Add(s0, a)
        b = MatMul(s1, w) \n y = Add(s1, b) }""",
        w=(8, 8),
    )
    assert ops(rewritten(model, choose_layout)) == ["Transpose", "MatMul", "Add", "MatMul", "Add"]


def test_a_network_without_attention_keeps_its_convolutions():
    model = graph("(float[1,8,6,6] x) => (float[1,8,6,6] y) { y = Conv(x, w) }", w=(8, 8, 1, 1))
    assert ops(rewritten(model, choose_layout), reshapes=True) == ["Conv"]


@given(st.integers(2, 9).flatmap(lambda rank: st.permutations(range(rank))), st.integers(4, 6))
def test_any_permutation_is_done_at_low_rank(perm, max_rank):
    sizes = [2 + axis % 2 for axis in range(len(perm))]
    array = moved = np.arange(np.prod(sizes)).reshape(sizes)
    for step in steps(sizes, perm, max_rank):
        assert len(step.perm) <= max_rank
        moved = moved.reshape(step.sizes).transpose(step.perm)
    assert (moved.ravel() == array.transpose(perm).ravel()).all()


def test_a_roll_and_a_partition_become_one_gather():
    text = """(float[batch,4,4,{c}] x) => (float[batch,2,2,2,{w}] y) {{
        a = Slice(x, one, four, one)
        b = Slice(x, zero, one, one)
        c = Concat<axis=1>(a, b)
        d = Reshape(c, cut)
        y = Transpose<perm=[0,1,3,2,4]>(d) }}"""
    bounds = {"zero": [0], "one": [1], "four": [4]}
    wide = graph(text.format(c=8, w=16), cut=[-1, 2, 2, 2, 16], **bounds)
    assert ops(rewritten(wide, merge_into_gathers)) == ["Gather"]
    narrow = graph(text.format(c=1, w=2), cut=[-1, 2, 2, 2, 2], **bounds)
    assert merge_into_gathers(narrow) == 0


def test_sibling_shuffles_become_one_before_the_linears():
    text = """(float[16,8] x) => (float[2,2,2,?] q, float[2,2,2,?] k) {
        a = MatMul(x, wq)
        b = Reshape(a, cut)
        q = Transpose<perm=[0,2,1,3]>(b)
        c = MatMul(x, wk)
        d = Reshape(c, cut)
        k = Transpose<perm=[0,2,1,3]>(d) }"""
    after = rewritten(graph(text, wq=(8, 8), wk=(8, 8), cut=[2, 2, 2, -1]), hoist_rows)
    assert ops(after) == ["Transpose", "MatMul", "MatMul"]
    assert hoist_rows(graph(text, wq=(8, 2), wk=(8, 2), cut=[2, 2, 2, -1])) == 0


def test_rows_that_nobody_reads_are_not_computed():
    text = """(float[1,10,8] x) => (float[1,?,?] y) {{
        a = MatMul(x, w)
        b = {middle}(a)
        c = Add(x, b)
        y = Slice(c, zero, one, one) }}"""
    constants = {"w": (8, 8), "zero": [0], "one": [1]}
    after = rewritten(graph(text.format(middle="Gelu"), **constants), hoist_rows)
    assert ops(after)[0] == "Slice"
    assert [n.outputs[0].shape[-2] for n in after.graph if n.op_type == "MatMul"] == [1]
    mixing = rewritten(graph(text.format(middle="Softmax<axis=1>"), **constants), hoist_rows)
    assert [n.outputs[0].shape[-2] for n in mixing.graph if n.op_type == "MatMul"] == [10]


def test_transposes_are_joined_unless_the_first_is_read_too():
    text = """(float[2,3,4] x) => (float[?,?,?] y{more}) {{
        a = Transpose<perm=[1,0,2]>(x)
        y = Transpose<perm=[0,2,1]>(a) }}"""
    assert ops(rewritten(graph(text.format(more="")), join_transposes)) == ["Transpose"]
    assert join_transposes(graph(text.format(more=", float[?,?,?] a"))) == 0


def test_sizes_that_are_not_known_are_left_as_they_were():
    model = graph(
        """(float[1,8,height,height] x) => (float[1,8,?,?] y) {
        a = Transpose<perm=[0,2,3,1]>(x)
        b = Relu(a)
        y = Transpose<perm=[0,3,1,2]>(b) }"""
    )
    after = rewritten(model, choose_layout)
    assert ops(after) == ["Transpose", "Relu", "Transpose"]
    assert_same(model, after, batch=5)
