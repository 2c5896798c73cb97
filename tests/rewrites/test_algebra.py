import numpy as np
import pytest
from graphs import assert_left_alone, graph, ops, rewritten

from hvexport.rewrites.affines import fold_affines
from hvexport.rewrites.canonical_affines import canonicalize_affines
from hvexport.rewrites.canonical_linears import canonicalize_linears
from hvexport.rewrites.commute import commute_layers
from hvexport.rewrites.drop_expands import drop_expands
from hvexport.rewrites.key_bias import drop_key_biases
from hvexport.rewrites.late_gates import delay_gates
from hvexport.rewrites.merge_linears import merge_linears
from hvexport.rewrites.simplify import simplify
from hvexport.rewrites.single_head import absorb_single_heads
from hvexport.rewrites.split_projections import split_projections

NORM = {"g": (4,), "b": (4,), "mean": (4,), "var": np.full(4, 2.0)}


def folded(model):
    return ops(rewritten(model, canonicalize_affines, fold_affines))


def test_a_position_bias_is_folded_to_a_constant():
    model = graph(
        """(float[1,4] x) => (float[1,4] y) {
        bias = Gather(table, index)
        y = Add(x, bias) }""",
        table=(7,),
        index=[3, 1, 1, 6],
    )
    assert ops(rewritten(model, simplify)) == ["Add"]


def test_gemm_and_a_broadcast_weight_become_plain_matmuls():
    model = graph(
        """(float[3,4] x) => (float[1,3,1,2] y) {
        a = Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b)
        c = Reshape(a, rows)
        y = MatMul(c, wp) }""",
        **{"w": (5, 4), "b": (5,), "rows": [1, 3, 1, 5], "wp": (1, 1, 5, 2)},
    )
    after = rewritten(model, canonicalize_linears)
    assert ops(after) == ["MatMul", "Add", "MatMul"]
    assert after.graph[-1].inputs[1].shape == (5, 2)
    per_row = graph("(float[3,1,4] x) => (float[3,1,2] y) { y = MatMul(x, w) }", w=(3, 4, 2))
    assert_left_alone(per_row, canonicalize_linears)


@pytest.mark.parametrize("equation", ["bid,bjd->bij", "...id,...jd->...ji", "bid,bjd->ijb"])
def test_einsum_becomes_a_matmul(equation):
    text = (
        '(float[2,3,4] p, float[2,5,4] q) => (float[?,?,?] y) {{ y = Einsum<equation="{}">(p, q) }}'
    )
    assert "MatMul" in ops(rewritten(graph(text.format(equation)), canonicalize_linears))
    assert_left_alone(graph(text.format("bid,bje->bij")), canonicalize_linears)


def test_batch_norm_folds_into_the_convolution_before_it():
    model = graph(
        """(float[1,4,5,5] x) => (float[1,4,5,5] y) {
        a = Conv<group=2, pads=[1,1,1,1]>(x, w)
        y = BatchNormalization(a, g, b, mean, var) }""",
        **{"w": (4, 2, 3, 3), **NORM},
    )
    assert folded(model) == ["Conv"]


@pytest.mark.parametrize(("pads", "expected"), [(0, ["Conv"]), (1, ["Mul", "Add", "Conv"])])
def test_batch_norm_folds_into_the_convolution_after_it_unless_that_pads(pads, expected):
    model = graph(
        f"""(float[1,4,5,5] x) => (float[1,6,?,?] y) {{
        a = BatchNormalization(x, g, b, mean, var)
        y = Conv<group=2, pads={[pads] * 4}>(a, w) }}""",
        **{"w": (6, 2, 3, 3), **NORM},
    )
    assert folded(model) == expected


@pytest.mark.parametrize(("padding", "norm_inputs"), [(0, 2), (2, 3)])
def test_a_norms_bias_crosses_windows_but_not_their_padding(padding, norm_inputs):
    model = graph(
        """(float[batch,6,4] x) => (float[?,2,3] y) {
        a = LayerNormalization(x, g, b)
        p = Pad(a, pads)
        c = Reshape(p, cut)
        y = MatMul(c, w) }""",
        **{"g": (4,), "b": (4,), "w": (4, 3), "cut": [-1, 2, 4], "pads": [0, 0, 0, 0, padding, 0]},
    )
    after = rewritten(model, canonicalize_affines, fold_affines)
    assert "Mul" not in ops(after)
    assert len(after.graph[0].inputs) == norm_inputs


def test_the_attention_scale_folds_into_the_queries():
    model = graph(
        """(float[5,8] x, float[2,4,5] k) => (float[2,5,5] y) {
        a = MatMul(x, w)
        b = Reshape(a, heads)
        q = Transpose<perm=[1,0,2]>(b)
        s = MatMul(q, k)
        t = Div(s, scale)
        y = Softmax(t) }""",
        **{"w": (8, 8), "heads": [5, 2, 4], "scale": 2.0},
    )
    assert folded(model) == ["MatMul", "Transpose", "MatMul", "Softmax"]


def test_a_scale_stays_where_another_reader_would_see_it():
    model = graph(
        """(float[5,4] x) => (float[5,4] y) {
        a = MatMul(x, w)
        b = Mul(a, g)
        y = Add(a, b) }""",
        **{"w": (4, 4), "g": (4,)},
    )
    assert_left_alone(model, fold_affines)


def test_a_joint_projection_is_split_and_its_unread_part_dropped():
    text = """(float[6,4] x) => (float[?,?,?] q, float[?,?,?] k) {{
        a = MatMul(x, w)
        b = Add(a, bias)
        c = Reshape(b, cut)
        q, k, v = Split<axis={axis}, num_outputs=3>(c) }}"""
    constants = {"w": (4, 12), "bias": (12,), "cut": [6, 2, 6]}
    after = rewritten(graph(text.format(axis=2), **constants), split_projections)
    assert ops(after) == ["MatMul", "Add", "MatMul", "Add"]
    assert_left_alone(graph(text.format(axis=0), **constants), split_projections)


def test_linears_merge_unless_the_middle_is_a_bottleneck():
    text = """(float[5,8] x) => (float[5,8] y) {
        a = MatMul(x, first)
        b = Add(a, bias)
        y = MatMul(b, second) }"""
    wide = graph(text, first=(8, 16), bias=(16,), second=(16, 8))
    assert ops(rewritten(wide, merge_linears)) == ["MatMul", "Add"]
    assert_left_alone(graph(text, first=(8, 2), bias=(2,), second=(2, 8)), merge_linears)


def attention(heads, gate=None):
    gated = "v4 = Mul(v3, gate)" if gate else "v4 = Reshape(v3, kept)"
    return graph(
        f"""(float[6,4] x{f", float{gate} gate" if gate else ""}) => (float[6,4] y) {{
        q1 = MatMul(x, wq) \n q2 = Reshape(q1, heads) \n q = Transpose<perm=[1,0,2]>(q2)
        k0 = MatMul(x, wk) \n k1 = Add(k0, bk)
        k2 = Reshape(k1, heads) \n k = Transpose<perm=[1,2,0]>(k2)
        v0 = MatMul(x, wv) \n v1 = Add(v0, bv)
        v2 = Reshape(v1, heads) \n v3 = Transpose<perm=[1,0,2]>(v2) \n {gated}
        s = MatMul(q, k) \n p = Softmax(s) \n o = MatMul(p, v4)
        o1 = Transpose<perm=[1,0,2]>(o) \n o2 = Reshape(o1, rows)
        y = MatMul(o2, wo) }}""",
        **dict.fromkeys(("wq", "wk", "wv"), (4, 8)),
        **{"wo": (8, 4), "bk": (8,), "bv": (8,), "rows": [6, 8]},
        **{"heads": [6, heads, -1], "kept": [heads, 6, -1]},
    )


def test_a_single_head_needs_two_projections_of_four():
    assert ops(rewritten(attention(1), absorb_single_heads)).count("MatMul") == 2 + 2
    assert_left_alone(attention(2), absorb_single_heads)


def test_the_key_bias_goes_unless_something_sees_the_scores():
    model = attention(2)
    assert ops(rewritten(model, drop_key_biases)).count("Add") == ops(model).count("Add") - 1
    next(node for node in model.graph if node.op_type == "Softmax").op_type = "Sigmoid"
    assert_left_alone(model, drop_key_biases)


def test_a_channel_gate_moves_behind_attention_and_a_token_gate_does_not():
    after = ops(rewritten(attention(2, "[2,1,4]"), delay_gates))
    assert after.index("Mul") > after.index("Softmax") + 1
    assert_left_alone(attention(2, "[2,6,1]"), delay_gates)


def test_a_pointwise_layer_runs_before_upsampling():
    text = """(float[1,4,3,3] x) => (float[1,2,?,?] y) {
        a = Resize<mode="linear">(x, , scales)
        y = Conv(a, w, b) }"""
    constants = {"scales": np.array([1.0, 1, 2, 2]), "b": (2,)}
    assert ops(rewritten(graph(text, w=(2, 4, 1, 1), **constants), commute_layers)) == [
        "Conv",
        "Resize",
    ]
    assert_left_alone(graph(text, w=(2, 4, 3, 3), **constants), commute_layers)


def test_a_pointwise_layer_runs_after_a_pool_that_counts_no_padding():
    text = """(float[1,4,6,6] x) => (float[1,2,?,?] y) {{
        a = Conv(x, w, b)
        y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad={}>(a) }}"""
    constants = {"w": (2, 4, 1, 1), "b": (2,)}
    after = rewritten(graph(text.format(0), **constants), commute_layers)
    assert ops(after) == ["AveragePool", "Conv"]
    assert_left_alone(graph(text.format(1), **constants), commute_layers)


def test_an_expand_is_left_to_broadcasting():
    def divided(width):
        return graph(
            f"""(float[6,{width}] x, float[6,1] n) => (float[6,8] y) {{
            e = Expand(n, whole)
            y = Div(x, e) }}""",
            whole=[6, 8],
        )

    assert ops(rewritten(divided(8), drop_expands)) == ["Div"]
    assert_left_alone(divided(1), drop_expands)


@pytest.mark.parametrize("batch", [2, "batch"])
def test_the_scale_of_cosine_attention_goes_to_the_norms(batch):
    model = graph(
        f"""(float[{batch},3,9,8] q, float[{batch},3,8,9] k) => (float[{batch},3,9,9] y) {{
        n = ReduceL2(q, last)
        u = Div(q, n)
        s = MatMul(u, k)
        y = Mul(s, scale) }}""",
        last=[-1],
        scale=(3, 1, 1),
    )
    assert ops(rewritten(model, fold_affines)) == ["ReduceL2", "Mul", "Div", "MatMul"]
