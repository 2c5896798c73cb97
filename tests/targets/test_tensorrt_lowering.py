"""TensorRT's lowering passes keep the results, and its compiler then fuses what they aim at."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from graphs import assert_left_alone, assert_same, graph, inputs, ops, rewritten, run
from hypothesis import given
from hypothesis import strategies as st

from hvexport.graph.attention import find_attentions
from hvexport.graph.files import file_bytes
from hvexport.graph.layers import layers
from hvexport.graph.shapes import infer_shapes
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.quantize.half import LIMITS, to_half
from hvexport.quantize.plan import Integers, RoundedLayer
from hvexport.quantize.ranges import Range
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.bundle.manifest import KernelCounts
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.registry import TARGETS
from hvexport.targets.tensorrt.attention import group_single_heads
from hvexport.targets.tensorrt.feature_maps import pool_by_reduction, upsample_by_gathers
from hvexport.targets.tensorrt.kernel_plan import count_kernels
from hvexport.targets.tensorrt.norms import expand_marked_norms, mark_long_norms
from hvexport.targets.tensorrt.simulation import simulate

BATCHES = st.sampled_from([1, 2, "batch"])


def attention(batch=2, heads=2, tokens=12, size=8, value_size=None, mask="Add", gate=False):
    """`gate` puts an activation after the queries' Linear, so that no weights can be padded."""
    value_size, rows = value_size or size, -1 if batch == "batch" else batch
    return graph(
        f"""(float[{batch},{tokens},16] x) => (float[{batch},{tokens},{heads * value_size}] y) {{
        n = Tanh(x)
        q0 = MatMul(n, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, keys)
        {"g = Tanh(q2)" * gate}
        q = Transpose<perm=[0,2,1,3]>({"g" if gate else "q2"})
        k0 = MatMul(n, wk)  k1 = Reshape(k0, keys)  k = Transpose<perm=[0,2,3,1]>(k1)
        v0 = MatMul(n, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, values)
        v = Transpose<perm=[0,2,1,3]>(v2)
        s = MatMul(q, k)  m = {mask}(s, bias)  p = Softmax(m)  o = MatMul(p, v)
        t = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(t, merged) }}""",
        wq=np.random.default_rng(0).normal(0, 0.1, (16, heads * size)),
        wk=(16, heads * size),
        wv=(16, heads * value_size),
        bq=(heads * size,),
        bv=(heads * value_size,),
        bias=(heads, tokens, tokens) if mask == "Add" else 0.3,
        keys=[rows, tokens, heads, size],
        values=[rows, tokens, heads, value_size],
        merged=[rows, tokens, heads * value_size],
    )


attentions = st.builds(
    attention,
    BATCHES,
    st.integers(1, 3),
    st.sampled_from([4, 9, 11]),
    st.sampled_from([1, 4, 16, 20]),
    st.sampled_from([None, 8, 32]),
    st.sampled_from(["Add", "Mul"]),
    st.booleans(),
)


def between_tokens(body, batch=1, side=8, **constants):
    """`body` makes the feature map `b` from the feature map `a`, of 16 channels."""
    return graph(
        f"""(float[{batch},{side},{side},16] x) => (float[{batch},height,width,16] y) {{
        f0 = MatMul(x, first)  f1 = Add(f0, bias)  f2 = Sigmoid(f1)  f3 = Mul(f1, f2)
        a = Transpose<perm=[0,3,1,2]>(f3)
        {body}
        c = Transpose<perm=[0,2,3,1]>(b)  y = Gelu(c) }}""".replace(
            "height,width", constants.pop("output", f"{side},{side}")
        ),
        first=(16, 16),
        bias=(16,),
        **constants,
    )


def long_norm(batch, sizes):
    shape = ",".join(map(str, [batch, *sizes]))
    return graph(
        f"(float[{shape}] x) => (float[{shape}] y) {{ y = LayerNormalization<axis=1>(x, w, b) }}",
        w=sizes,
        b=sizes,
    )


def lower(model, integers=None, **config):
    TARGETS["tensorrt"].lower(model, config, integers or {})


def in_half(model):
    model = model.clone()
    infer_shapes(model)
    to_half(model, {}, LIMITS[0])
    expand_marked_norms(model)
    infer_shapes(model)
    return model


def counts(model):
    pytest.importorskip("tensorrt_rtx")
    engine = build_engine(file_bytes(in_half(model)))
    return count_kernels(engine, len(find_attentions(model.graph)))


def simulated(model, feeds, folder):
    saved = TemporaryModel(model, folder)
    return simulate(saved.path, 1).run(feeds)["y"]


@given(attentions)
def test_lowered_attention_computes_the_same_with_heads_that_fuse(model):
    lowered = rewritten(model, lower)
    onnx.checker.check_model(file_bytes(lowered), full_check=True)
    (found,) = find_attentions(lowered.graph)
    queries, _, values = (value.shape for value in found.operands)
    assert queries[-1] == values[-1] >= 16 and queries[-1] % 8 == 0
    assert tuple(queries[:2]) != (1, 1)


@given(attentions, st.sets(st.integers(0, 2), min_size=1))
def test_padded_and_joined_int8_layers_keep_their_whole_numbers(model, chosen):
    integers = {}
    for layer in (layer for index, layer in enumerate(layers(model.graph)) if index in chosen):
        steps = np.abs(layer.weight).max(axis=1) / 127
        whole = np.rint(layer.weight / steps[:, None]).astype(np.int8)
        integers[layer.key] = Integers(Range(-1, 1), None, RoundedLayer(whole, steps, layer.bias))
    apart, fused = model.clone(), model.clone()
    lower(apart, integers, fusions=False)
    lower(fused, integers, fusions=True)
    assert "QuantizeLinear" in ops(fused)
    assert_same(apart, fused)


def test_padding_goes_into_the_weights():
    lowered = rewritten(attention(size=4), lower)
    assert [len(layer.weight) for layer in layers(lowered.graph)] == [32] * 3
    assert ops(lowered).count("Pad") == 1  # the channel of ones


def test_a_single_head_is_left_alone_if_its_softmax_is_across_queries():
    model = attention(batch=1, heads=1)
    next(n for n in model.graph if n.op_type == "Softmax").attributes.add(ir.AttrInt64("axis", 2))
    assert_left_alone(model, group_single_heads)


@pytest.mark.parametrize(
    "shape",
    [
        {"size": 4},
        {"size": 16, "value_size": 32},
        {"size": 8, "gate": True},
        {"size": 8, "batch": "batch"},
        {"size": 32, "batch": 1, "heads": 1},
        {"size": 32, "batch": 1, "heads": 1, "tokens": 11},
    ],
)
def test_tensorrt_fuses_attention_only_once_it_is_lowered(shape):
    before, after = counts(model := attention(**shape)), counts(rewritten(model, lower))
    assert (before.fused_attentions, after.fused_attentions, after.attentions) == (0, 1, 1)
    assert after.kernels < before.kernels


@given(BATCHES, st.sampled_from(["MaxPool", "AveragePool"]), st.sampled_from([1, 2, 4]))
def test_pools_become_reductions(batch, op_type, tall):
    body = f"b = {op_type}<kernel_shape=[{tall},2], strides=[{tall},2]>(a)"
    model = between_tokens(body, batch, output=f"{8 // tall},4")
    assert op_type not in ops(rewritten(model, pool_by_reduction))


@given(
    BATCHES,
    st.sampled_from(["align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel"]),
    st.integers(1, 3),
    st.integers(1, 4),
)
def test_upsampling_becomes_gathers(batch, mode, side, factor):
    body = f'b = Resize<mode="linear", coordinate_transformation_mode="{mode}">(a, , scales)'
    scales, output = [1.0, 1.0, float(factor), 2.0], f"{side * factor},{side * 2}"
    model = between_tokens(body, batch, side, scales=scales, output=output)
    assert "Resize" not in ops(rewritten(model, upsample_by_gathers))


def test_overlapping_pools_and_fractional_scales_are_left_alone():
    pool = "b = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(a)"
    assert_left_alone(between_tokens(pool), pool_by_reduction)
    resize, scales = 'b = Resize<mode="linear">(a, , scales)', [1.0, 1.0, 2.1, 2.1]
    assert_left_alone(between_tokens(resize, scales=scales, output="16,16"), upsample_by_gathers)


@pytest.mark.parametrize("batch", [1, 2, "batch"])
def test_activations_end_up_directly_behind_convolutions(batch):
    model = between_tokens("b = Conv<group=16, pads=[1,1,1,1]>(a, w)", batch, w=(16, 1, 3, 3))
    lowered = rewritten(model, lower)
    assert ops(lowered) == ["Transpose", "Conv", "Sigmoid", "Mul", "Conv", "Gelu", "Transpose"]


@pytest.mark.parametrize(
    ("batch", "sizes"), [(1, (196, 48)), ("batch", (48, 14, 14)), (2, (9000,))]
)
@pytest.mark.parametrize(("offset", "gain"), [(0, 1), (20, 1), (0, 3000)])
def test_a_norm_in_two_stages_is_as_accurate_as_one(tmp_path, batch, sizes, offset, gain):
    model, staged = long_norm(batch, sizes), long_norm(batch, sizes)
    feeds = {"x": (inputs(model)["x"] * gain + offset).astype(np.float16).astype(np.float32)}
    assert mark_long_norms(staged) == 1 and expand_marked_norms(staged.clone()) == 0
    assert "LayerNormalization" not in ops(staged := in_half(staged))
    assert relative_error(simulated(staged, feeds, tmp_path), run(model, feeds)["y"]) < 1e-3


def test_a_norm_in_two_stages_takes_fewer_kernels():
    model = long_norm(1, (3136, 48))
    assert counts(rewritten(model, lower)).kernels < counts(model).kernels


def test_the_simulation_keeps_attentions_sums_in_fp16(tmp_path):
    """With equal scores, the sum of the values overflows before it is divided by their number."""
    model = graph(
        """(float[1,2,4,16] q, float[1,2,16,64] k, float[1,2,64,16] v) => (float[1,2,4,16] y) {
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""
    )
    feeds = inputs(model)
    error = relative_error(simulated(in_half(model), feeds, tmp_path), run(model, feeds)["y"])
    assert error < 1e-2
    feeds |= {"q": feeds["q"] * 0, "v": np.full_like(feeds["v"], 2000)}
    assert np.isinf(simulated(in_half(model), feeds, tmp_path)).all()


STEPS = {
    "function={ name=__myl_Add }": (1, 0),
    'fully_connected={ name="_gemm_mha_v2/MatMul_1" layers="[ONNX Layer: a]\n[ONNX Layer: b]" }': (
        1,
        0,
    ),
    "function={ name=_gemm_mha_v2 fqn=_gemm_mha_v2_0x1 }": (1, 1),
    'wait={ name="event" }': (0, 0),
}


@given(st.lists(st.sampled_from(list(STEPS)), min_size=1), st.binary())
def test_only_the_kernels_of_the_first_main_block_are_counted(steps, noise):
    def block(name, lines):
        return f"\n{name} {{\n label bb1:\n  " + "\n  ".join(lines) + "\n}\n"

    text = block("shape_main", STEPS) + block("main", steps) + block("main", STEPS)
    kernels, fused = map(sum, zip(*map(STEPS.get, steps), strict=True))
    expected = KernelCounts(kernels, fused, 1000) if kernels else None
    assert count_kernels(noise + text.encode() + noise, 1000) == expected
    assert count_kernels(noise, 1) is None
