"""Each exact rewrite on a small graph, against that graph on ONNX Runtime."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx_ir.passes import common

from hvexport.graph.files import file_bytes
from hvexport.graph.shapes import infer_shapes
from hvexport.rewrites.exact import EXACT
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error


def rewritten(body, shape=(2, 4, 6, 7), opset=20):
    """The operators after the exact rewrites, which must leave the result as it was."""
    model = ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["": {opset}]>'
        f"g (float{list(shape)} x) => (float[] y) {{ {body} }}"
    )
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    infer_shapes(model)
    feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    expected = open_session("onnxruntime", file_bytes(model), threads=1).run(feeds)["y"]
    for _, _, rewrite in EXACT:
        if rewrite(model):
            infer_shapes(model)
    for target in ("onnxruntime", "openvino"):
        got = open_session(target, file_bytes(model), threads=1).run(feeds)["y"]
        assert relative_error(got, expected) < 1e-5, target
    return [node.op_type for node in model.graph]


def ints(**values):
    return "".join(f"{k} = Constant<value_ints = {list(v)}>() " for k, v in values.items())


def floats(**values):
    return "".join(
        f"{k} = Constant<value_floats = {list(map(float, v))}>() " for k, v in values.items()
    )


POOL = "kernel_shape = [3, 3], strides = [2, 2]"
NORM = (
    ints(axis=[1])
    + floats(two=[2], tiny=[0.001])
    + ("m = ReduceMean(x, axis) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, axis) ")
)
GROUPED = "g = Reshape(x, to) n = InstanceNormalization(g, one, zero) y = Reshape(n, back)"
CASES = {
    "ceil mode": (
        f"y = AveragePool<{POOL}, pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>(x)",
        ["Pad", "AveragePool"],
    ),
    "auto_pad": (f'y = MaxPool<{POOL}, auto_pad = "SAME_LOWER">(x)', ["MaxPool"]),
    "dilated maximum": (
        "y = MaxPool<kernel_shape = [2, 1], dilations = [3, 1]>(x)",
        ["Slice", "Slice", "Max", "Slice"],
    ),
    "dilated average": (
        "y = AveragePool<kernel_shape = [2, 3], dilations = [2, 2], pads = [1, 1, 0, 1]>(x)",
        ["MatMul", "MatMul"],
    ),
    "an ordinary pool is left alone": (f"y = AveragePool<{POOL}>(x)", ["AveragePool"]),
    "antialias": (
        ints(to=[2, 4, 3, 4]) + 'y = Resize<mode = "linear", antialias = 1>(x, , , to)',
        ["MatMul", "MatMul"],
    ),
    "fractional nearest": (floats(by=[1, 1, 1.5, 1]) + "y = Resize(x, , by)", ["Gather"]),
    "an ordinary resize is left alone": (
        floats(by=[1, 1, 2, 2]) + 'y = Resize<mode = "linear">(x, , by)',
        ["Resize"],
    ),
    "tiling fold": (
        ints(to=[2, 4, 42], image=[12, 14], block=[2, 2])
        + "c = Reshape(x, to) y = Col2Im<strides = [2, 2]>(c, image, block)",
        ["Reshape", "Reshape", "Transpose", "Reshape"],
    ),
    "wrap": (
        ints(by=[0, 0, 0, 2, 0, 0, 0, 1]) + 'y = Pad<mode = "wrap">(x, by)',
        ["Slice", "Slice", "Concat"],
    ),
    "negative pad": (ints(by=[0, 0, -1, 2, 0, 0, 0, 0]) + "y = Pad(x, by)", ["Pad", "Slice"]),
    "an ordinary pad is left alone": (ints(by=[0, 0, 1, 2] * 2) + "y = Pad(x, by)", ["Pad"]),
    "one group": (
        ints(to=[0, 1, -1], back=[2, 4, 6, 7]) + floats(one=[1], zero=[0]) + GROUPED,
        ["LayerNormalization"],
    ),
    "two groups are left alone": (
        ints(to=[0, 2, -1], back=[2, 4, 6, 7]) + floats(one=[1, 1], zero=[0, 0]) + GROUPED,
        ["Reshape", "InstanceNormalization", "Reshape"],
    ),
    "channels-first LayerNorm": (
        NORM + "e = Add(v, tiny) s = Sqrt(e) n = Div(d, s) y = Mul(two, n)",
        ["Transpose", "LayerNormalization", "Transpose"],
    ),
    "std + epsilon is left alone": (
        NORM + "s = Sqrt(v) e = Add(s, tiny) y = Div(d, e)",
        ["ReduceMean", "Sub", "Pow", "ReduceMean", "Sqrt", "Add", "Div"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_rewrite(name):
    body, ops = CASES[name]
    assert rewritten(body) == ops


@pytest.mark.parametrize("groups", [1, 2])
def test_native_group_normalization(groups):
    affine = floats(a=[1, 2, 3, 4], b=[0, 1, 0, 2])
    body = f"{affine} y = GroupNormalization<num_groups = {groups}>(x, a, b)"
    assert "GroupNormalization" not in rewritten(body, opset=21)


def test_indices_and_unpooling():
    window = "<kernel_shape = [2, 2], strides = [2, 2]>"
    ops = rewritten(f"v, i = MaxPool{window}(x) y = MaxUnpool{window}(v, i)", (2, 4, 6, 8))
    assert not {"MaxPool", "MaxUnpool"} & set(ops)


@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    st.tuples(*[st.sampled_from([0.2, 0.5, 1, 1.3, 2, 3, 7])] * 2),
)
def test_any_resize(mode, coordinates, rounding, scales):
    how = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    body = f'y = Resize<{how}, nearest_mode = "{rounding}">(x, , by)'
    assert len(rewritten(floats(by=[1, 1, *scales]) + body)) <= 2
