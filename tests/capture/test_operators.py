"""Pools, resizes, windows and norms come out right on both CPU runtimes, and build on TensorRT."""

import math
import runpy

import pytest
import torch
import torch.nn.functional as F
from exporting import After, assert_exact, assert_matches, exported, op_types
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

from hvexport import export_onnx
from hvexport.runtime.backends.tensorrt.engine import build_engine

sizes = st.tuples(st.integers(3, 19), st.integers(3, 19))
few = settings(max_examples=20)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def check_if_valid(tail, size):
    try:
        result = tail(torch.rand(1, 4, *size))
    except RuntimeError, ValueError:
        result = None
    assume(result is not None and result.numel() and result.isfinite().all())
    assert_exact(tail, size)


@st.composite
def windows(draw):
    kernel = draw(pairs(1, 5))
    return kernel, draw(pairs(1, 4)), tuple(draw(st.integers(0, k // 2)) for k in kernel)


@given(sizes, windows(), st.booleans(), st.booleans(), st.sampled_from([None, None, 3]))
def test_average_pools(size, window, ceil, counted, divisor):
    check_if_valid(lambda x: F.avg_pool2d(x, *window, ceil, counted, divisor), size)


@given(sizes, windows(), pairs(1, 2), st.booleans())
def test_max_pools(size, window, dilation, ceil):
    check_if_valid(lambda x: F.max_pool2d(x, *window, dilation, ceil), size)


@few
@given(sizes, pairs(1, 12), st.sampled_from([F.adaptive_avg_pool2d, F.adaptive_max_pool2d]))
def test_adaptive_pools(size, wanted, pool):
    check_if_valid(lambda x: pool(x, wanted), size)


@few
@given(sizes, windows(), pairs(1, 2), st.booleans())
def test_pool_indices_break_ties_as_pytorch_does(size, window, dilation, ceil):
    def tail(x):
        values, places = F.max_pool2d(x.relu(), *window, dilation, ceil, return_indices=True)
        return values + places

    check_if_valid(tail, size)


MODES = [{"mode": mode} for mode in ("nearest", "nearest-exact", "area")] + [
    {"mode": mode, "align_corners": corners, "antialias": antialias}
    for mode in ("bilinear", "bicubic")
    for corners in (False, True)
    for antialias in (False, True)
]
scales = st.sampled_from([0.3, 0.5, 0.75, 1.0, 1.05, 1.5, 1.7, 2.0, 3.0])
amounts = st.one_of(
    st.fixed_dictionaries({"size": pairs(1, 40)}),
    st.fixed_dictionaries(
        {"scale_factor": st.tuples(scales, scales), "recompute_scale_factor": st.booleans()}
    ),
)


@settings(max_examples=70)
@given(sizes, st.sampled_from(MODES), amounts)
def test_resizes(size, mode, amount):
    # Antialiased to a width of 1, PyTorch disagrees with itself on a channels-last copy.
    width = amount["size"][1] if "size" in amount else size[1] * amount["scale_factor"][1]
    assume(width >= 2 or not mode.get("antialias"))
    check_if_valid(lambda x: F.interpolate(x, **mode, **amount), size)


@few
@given(sizes, windows(), pairs(1, 2))
def test_unfold_and_fold(size, window, dilation):
    kernel, stride, padding = window

    def tail(x):
        columns = F.unfold(x, kernel, dilation, padding, stride).softmax(1)
        return F.fold(columns, size, kernel, dilation, padding, stride)

    check_if_valid(tail, size)


@few
@given(st.data())
def test_reshape_and_transpose_chains(data):
    steps = []
    for _ in range(data.draw(st.integers(1, 3))):
        factors = data.draw(st.permutations([2, 2, 2, 2, 2, 2, 3, 3]))
        cuts = [0, *sorted(data.draw(st.sets(st.integers(1, 7)))), 8]
        shape = [math.prod(factors[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)]  # noqa: RUF007
        steps.append((shape, data.draw(st.permutations(range(1, len(shape) + 1)))))

    def tail(x):
        for shape, order in steps:
            x = x.reshape(-1, *shape).permute(0, *order)
        return x.flatten(1)

    assert_exact(tail, (12, 12), batch=data.draw(st.sampled_from([1, "dynamic"])))


def unpooled(x):
    values, places = F.max_pool2d(x.relu(), 2, return_indices=True)
    return F.max_unpool2d(values + 1, places, 2, output_size=x.shape[2:])


def masked_by_slices(x):
    mask = torch.zeros(1, 1, *x.shape[2:])
    mask[:, :, :3, 2:] = 1
    return x * mask


def written_through_a_view(x):
    x.flatten(2).add_(1)
    return x * 2


def without_gradients(x):
    with torch.no_grad():
        return x.sigmoid() + 1


def shifted_windows(x):
    x = F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)).roll((-2, 1), (-2, -1))
    b, c, h, w = x.shape
    return x.view(b, c, h // 4, 4, w // 4, 4).permute(0, 2, 4, 3, 5, 1).flatten(3, 4).softmax(3)


def attended(x):
    q = x.flatten(2).transpose(1, 2)[:, None]
    return F.scaled_dot_product_attention(q, q, q, torch.eye(q.shape[2]))


BUILT = {
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (7, 5)) + F.adaptive_max_pool2d(x, (7, 5)),
    "ceil": lambda x: F.avg_pool2d(x, 3, 2, 1, True) + F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "dilated": lambda x: F.max_pool2d(x, 3, 2, 1, dilation=2),
    "unpool": unpooled,
    "antialiased": lambda x: F.interpolate(x, (4, 5), mode="bicubic", antialias=True),
    "fold": lambda x: F.fold(F.unfold(x, 3, padding=1).softmax(1), x.shape[2:], 3, padding=1),
    "group norms": nn.Sequential(nn.GroupNorm(1, 4), nn.GroupNorm(2, 4)),
    "circular": lambda x: F.pad(x, (2, 1, 1, -2), "circular"),
}
OTHERS = {
    "pools in 1d": lambda x: F.adaptive_max_pool1d(F.avg_pool1d(x.flatten(2), 3, 2, 1, True), 7),
    "pools in 3d": lambda x: F.adaptive_avg_pool3d(F.max_pool3d(x[:, None], 2, 1), (2, 4, 5)),
    "no batch axis": lambda x: F.adaptive_avg_pool2d(x.flatten(0, 1), (5, 2)),
    "linear": lambda x: F.interpolate(x.flatten(2), scale_factor=0.7, mode="linear"),
    "trilinear": lambda x: F.interpolate(x[:, None], (3, 7, 20), mode="trilinear"),
    "lanczos": lambda x: F.interpolate(x, (6, 17), mode="lanczos", antialias=True),
    "halo windows": lambda x: F.pad(x, (1, 1, 1, 1)).unfold(2, 4, 2).unfold(3, 5, 3).flatten(4),
    "shifted windows": shifted_windows,
    "cropping pad": lambda x: F.pad(F.pad(x, (-1, 2, 1, -3), value=2), (1, 2, 2, 0), "reflect"),
    "chunks": lambda x: torch.cat(x.chunk(3, 3)[::-1], 3) * x.split([1, 3], 1)[0],
    "mixed types": lambda x: x * torch.arange(x.shape[3]) / 2 + (x > 0),
    "where of mixed types": lambda x: torch.where(x > 0, (x > 1).long(), 0.5) * x,
    "slice assignment": masked_by_slices,
    "write through a view": written_through_a_view,
    "no_grad": without_gradients,
    "attention": attended,
    "pixel shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2).flip(3), 2),
    "same padding": nn.Sequential(
        nn.Conv2d(4, 4, 2, padding="same"), nn.ConvTranspose2d(4, 2, 2, 2)
    ),
}


@pytest.mark.parametrize("name", BUILT)
def test_hard_operators_are_exact_and_build_on_tensorrt(name):
    assert build_engine(assert_exact(BUILT[name], (10, 13), batch="dynamic"))


@pytest.mark.parametrize("name", OTHERS)
def test_other_operators_are_exact(name):
    if name == "lanczos" and not hasattr(torch.ops.aten, "_upsample_lanczos2d_aa"):
        pytest.skip("this release of PyTorch has no Lanczos filter")
    assert_exact(OTHERS[name], (10, 13), batch="dynamic")


def test_ordinary_pools_and_resizes_stay_single_operators():
    def tail(x):
        x = F.interpolate(F.max_pool2d(x, 3, 2, 1).tanh(), (9, 11), mode="bilinear").tanh()
        return F.interpolate(x, scale_factor=2)

    ops = op_types(assert_exact(tail, (8, 8)))
    assert (ops.count("MaxPool"), ops.count("Resize"), ops.count("Gather")) == (1, 2, 0)


def centred(x, axis):
    return x - x.mean(axis, keepdim=True)


def by_moments(x):
    mean = x.mean(1, keepdim=True)
    variance = ((x * x).mean(1, keepdim=True) - mean * mean).clamp(0)
    return (x - mean) * torch.rsqrt(variance + 1e-2)


NORMS = {
    "last": lambda x: centred(x, -1) / (centred(x, -1).pow(2).mean(-1, keepdim=True) + 1e-5).sqrt(),
    "first": lambda x: centred(x, 1) / torch.sqrt(x.var(1, unbiased=False, keepdim=True) + 1e-6),
    "unbiased": lambda x: centred(x, 1) * torch.rsqrt(x.var(1, keepdim=True) + 1e-2) * 2 + 1,
    "power": lambda x: centred(x, (2, 3)) * (x.var((2, 3), keepdim=True) + 1e-5) ** -0.5,
    "moments": by_moments,
    "pair": lambda x: centred(x, 3) / (torch.var_mean(x, 3, keepdim=True)[0] + 1e-3).sqrt(),
}


@pytest.mark.parametrize("name", NORMS)
def test_hand_written_layer_norm_becomes_the_operator(name):
    ops = op_types(assert_exact(NORMS[name], (5, 6)))
    assert ops.count("LayerNormalization") == 1
    assert "ReduceMean" not in ops


def test_the_export_cases(data_folder):
    cases = runpy.run_path(str(data_folder / "cases" / "export_cases.py"))
    assert len(cases["SIZES"]) == 14
    for name, size in cases["SIZES"].items():
        module = cases[name]()
        content = exported(module, size, batch="dynamic")
        assert_matches(content, module, *((batch, 3, *size) for batch in (1, 2, 5)))
        assert build_engine(content)


def test_a_large_map_is_resampled_by_its_taps():
    module = After(lambda x: F.interpolate(x, scale_factor=1.3, mode="bilinear"))
    content = exported(module, (101, 91))
    assert "Gather" in op_types(content)
    assert_matches(content, module, (1, 3, 101, 91))


def test_extremes_over_all_axes():
    module = After(lambda x: (x - x.amin()) / x.amax(keepdim=True))
    assert_matches(exported(module, (5, 6), batch=2), module, (2, 3, 5, 6))


def test_a_model_that_returns_its_input_among_its_outputs(tmp_path):
    class Echo(nn.Module):
        def forward(self, x):
            return x, x.relu()

    assert len(export_onnx(Echo(), tmp_path / "echo.onnx", size=4).outputs) == 2
