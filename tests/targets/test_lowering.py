from functools import partial

import numpy as np
import pytest
from graphs import assert_left_alone, graph, ops, rewritten
from hypothesis import given
from hypothesis import strategies as st

from hvexport.graph.shapes import dims
from hvexport.rewrites.affines import fold_affines
from hvexport.targets.onnxruntime.broadcasts import pack_broadcasts
from hvexport.targets.onnxruntime.norms import norms_by_instance
from hvexport.targets.openvino.epilogues import separate_transposes
from hvexport.targets.openvino.linears import linears_by_convolution
from hvexport.targets.openvino.pools import pool_by_convolution
from hvexport.targets.openvino.quantizers import (
    gather_bytes,
    quantize_early,
    separate_from_float_layers,
)
from hvexport.targets.openvino.views import chain_reshapes, overwrite_private_operands
from hvexport.targets.passes.averages import mean_by_matrix, resample_by_matrices
from hvexport.targets.passes.packing import pack_dot_products

LEVELS = {"step": np.float32(0.05), "zero": np.uint8(128)}
PAIR = ["QuantizeLinear", "DequantizeLinear"]


def quantized(source, result):
    return f"q = QuantizeLinear({source}, step, zero)\n {result} = DequantizeLinear(q, step, zero)"


def dot_product(rows, outputs=1, batch=1):
    return graph(
        f"""(float[{batch},{rows},4] x) => (float[{batch},{rows},{outputs}] y) {{
        a = MatMul(x, w)
        b = Add(a, bias)
        y = Sigmoid(b) }}""",
        w=(4, outputs),
        bias=(outputs,),
    )


@given(st.integers(64, 200), st.sampled_from([1, 2, "batch"]))
def test_a_dot_product_takes_several_rows_at_once(pairs, batch):
    model = rewritten(dot_product(2 * pairs, batch=batch), partial(pack_dot_products, quantized=()))
    assert ops(model) == ["MatMul", "Add", "Sigmoid"]
    assert dims(next(n for n in model.graph if n.op_type == "Sigmoid").outputs[0])[-1] > 1


def test_few_rows_several_outputs_and_quantized_layers_are_left_alone():
    for model, quantized in ((dot_product(16), ()), (dot_product(256, 2), ())):
        assert_left_alone(model, partial(pack_dot_products, quantized=quantized))
    assert_left_alone(dot_product(256), partial(pack_dot_products, quantized={"w"}))


@given(st.integers(1, 70), st.integers(1, 9), st.sampled_from([1, 2, "batch"]))
def test_a_linear_becomes_a_convolution(rows, outputs, batch):
    model = dot_product(rows, outputs, batch)
    converted = rewritten(model, partial(linears_by_convolution, keys={"w"}))
    assert ops(converted) == ["Transpose", "Conv", "Transpose", "Sigmoid"]
    assert_left_alone(model, partial(linears_by_convolution, keys=()))


def gated(rows, width, gate, batch=1):
    return graph(
        f"""(float[{batch},{rows},{width}] x, float[{gate}] gate) => (float[?,?,?] y) {{
        a = Mul(x, gate)
        y = Add(a, shift) }}""",
        shift=(width,),
    )


@given(st.integers(256, 400), st.integers(2, 24), st.sampled_from([1, 2, "batch"]))
def test_short_rows_are_scaled_and_shifted_side_by_side(pairs, width, batch):
    model = rewritten(gated(2 * pairs, width, f"1,{width}", batch), pack_broadcasts)
    assert ops(model) == ["Tile", "Mul", "Add"]
    assert dims(next(n for n in model.graph if n.op_type == "Add").inputs[1])[0] > width


def test_long_rows_and_a_gate_for_each_sample_are_not_packed():
    assert_left_alone(gated(512, 128, "128"), pack_broadcasts)
    model = rewritten(gated(512, 8, "2,1,8", batch=2), pack_broadcasts)
    assert ops(model) == ["Mul", "Add"]


@pytest.mark.parametrize(
    ("width", "expected"),
    [(16, ["InstanceNormalization", "Mul", "Add"]), (64, ["LayerNormalization"])],
)
def test_only_a_narrow_norm_with_an_affine_is_taken_apart(width, expected):
    text = f"(float[9,{width}] x) => (float[9,{width}] y) {{ y = LayerNormalization(x, g, b) }}"
    model = graph(text, g=(width,), b=(width,))
    assert ops(rewritten(model, partial(norms_by_instance, rows_too=True))) == expected


@pytest.mark.parametrize(("scale", "expected"), [(0.5, PAIR), (-0.5, ["Mul", *PAIR])])
def test_a_positive_scale_folds_into_a_quantizer(scale, expected):
    text = f"(float[4,8] x) => (float[4,8] y) {{ a = Mul(x, scale)\n {quantized('a', 'y')} }}"
    assert ops(rewritten(graph(text, scale=scale, **LEVELS), fold_affines)) == expected


def test_a_scale_that_is_squared_folds_into_a_quantizer_twice():
    text = f"""(float[4,8] x) => (float[4,8] y) {{
        a = Mul(x, scale)
        b = Mul(a, a)
        {quantized("b", "y")} }}"""
    assert ops(rewritten(graph(text, scale=0.5, **LEVELS), fold_affines)) == ["Mul", *PAIR]


def test_bytes_are_moved_by_a_gather():
    model = graph(
        f"""(float[4,2,4,16] x) => (float[4,4,2,16] y) {{
        a = Transpose<perm=[0,2,1,3]>(x)
        {quantized("a", "y")} }}""",
        **LEVELS,
    )
    assert_left_alone(model, gather_bytes)
    assert ops(rewritten(model, quantize_early, gather_bytes)) == [*PAIR, "Gather"]


def test_a_quantizer_stays_behind_the_heads_of_attention():
    model = graph(
        f"""(float[4,2,9,9] x, float[4,2,9,8] v) => (float[4,9,16] y) {{
        p = Softmax(x)
        m = MatMul(p, v)
        t = Transpose<perm=[0,2,1,3]>(m)
        r = Reshape(t, tokens)
        {quantized("r", "y")} }}""",
        tokens=[4, 9, 16],
        **LEVELS,
    )
    assert_left_alone(model, quantize_early)


def test_a_quantizer_behind_a_float_linear_is_parted_from_it():
    model = graph(
        f"""(float[1,64,32] x) => (float[1,64,8] y) {{
        a = MatMul(x, w)
        {quantized("a", "d")}
        u = DequantizeLinear(whole, step)
        y = MatMul(d, u) }}""",
        w=(32, 16),
        whole=np.ones((16, 8), np.int8),
        **LEVELS,
    )
    parted = rewritten(model, separate_from_float_layers)
    assert ops(parted, reshapes=True)[:5] == ["MatMul", "Reshape", *PAIR, "Reshape"]
    assert_left_alone(parted, separate_from_float_layers)


def test_one_reshape_reads_a_map_that_becomes_tokens():
    model = graph(
        """(float[1,8,4,4] x) => (float[1,16,8] y, float[2,2,4,8] z) {
        t = Transpose<perm=[0,2,3,1]>(x)
        a = Reshape(t, windows)
        z = Relu(a)
        b = Reshape(t, tokens)
        y = Tanh(b) }""",
        windows=[2, 2, 4, 8],
        tokens=[1, 16, 8],
    )
    (reader,) = rewritten(model, chain_reshapes).graph[0].outputs[0].consumers()
    assert dims(reader.outputs[0]) == (1, 16, 8)


def test_a_map_that_comes_back_from_tokens_never_left():
    model = graph(
        """(float[1,8,4,4] x) => (float[1,4,4,8] y, float[1,8,4,4] z) {
        t = Transpose<perm=[0,2,3,1]>(x)
        y = Tanh(t)
        m = Transpose<perm=[0,3,1,2]>(t)
        z = Relu(m) }"""
    )
    assert ops(rewritten(model, separate_transposes)) == ["Transpose", "Tanh", "Relu"]


@pytest.mark.parametrize(
    ("shift", "expected"), [(0.5, ["MatMul", "Add"]), ((8,), ["Mul", "Add", "MatMul"])]
)
def test_a_mean_comes_before_a_scale_and_shift_by_one_number(shift, expected):
    model = graph(
        """(float[2,16,8] x) => (float[2,1,8] y) {
        a = Mul(x, scale)
        b = Add(a, shift)
        y = ReduceMean(b, tokens) }""",
        scale=3.0,
        shift=shift,
        tokens=[1],
    )
    assert ops(rewritten(model, mean_by_matrix)) == expected


def test_a_reshape_that_copies_a_size_is_not_chained():
    text = """(float[4,6] x) => (float[4,3,2] y, float[2,12] z) {
        r = Relu(x)
        y = Reshape(r, copying)
        z = Reshape(r, wide) }"""
    assert_left_alone(graph(text, copying=[0, 3, 2], wide=[2, 12]), chain_reshapes)


def test_a_sum_overwrites_the_operand_that_nothing_else_reads():
    model = graph(
        """(float[4,6] x, float[24] w) => (float[24] y, float[4,6] z) {
        shared = Relu(x)
        z = Tanh(shared)
        view = Reshape(shared, flat)
        own = Tanh(w)
        y = Add(view, own) }""",
        flat=[24],
    )
    swapped = rewritten(model, overwrite_private_operands)
    assert [value.name for value in swapped.graph[-1].inputs] == ["own", "view"]
    assert_left_alone(swapped, overwrite_private_operands)


def pooled(side, channels, kernel, stride, batch=1):
    return graph(
        f"""(float[{batch},{channels},{side},{2 * side}] x) => (float[?,?,?,?] y) {{
        a = AveragePool<kernel_shape=[{kernel},{kernel}], strides=[{stride},{stride}]>(x)
        y = Relu(a) }}"""
    )


@given(st.integers(1, 4), st.integers(2, 4), st.sampled_from([1, 2, "batch"]))
def test_a_pool_that_tiles_a_small_map_is_one_convolution_or_one_product(tiles, kernel, batch):
    model = pooled(tiles * kernel, 3, kernel, kernel, batch)
    assert ops(rewritten(model, pool_by_convolution)) == ["Conv", "Relu"]
    assert ops(rewritten(model, resample_by_matrices)) == ["MatMul", "Relu"]


def test_a_larger_map_takes_a_product_an_axis_and_overlapping_windows_none():
    assert ops(rewritten(pooled(32, 16, 2, 2), resample_by_matrices)) == [
        "MatMul",
        "MatMul",
        "Relu",
    ]
    for config in (pool_by_convolution, resample_by_matrices):
        assert_left_alone(pooled(8, 3, 3, 2), config)
