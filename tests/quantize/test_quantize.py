import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from graphs import graph, outputs_of, random, run
from hypothesis import given
from hypothesis import strategies as st

from hvexport.graph.edit import constant
from hvexport.graph.files import file_bytes
from hvexport.quantize.assignment import precision_assignments
from hvexport.quantize.calibration import Techniques, calibrate
from hvexport.quantize.points import find_points
from hvexport.quantize.ranges import Criterion, Range, choose_range
from hvexport.quantize.rounding import PAIR_LIMIT, largest_pair_sums, round_weights
from hvexport.quantize.statistics import Moments, gather
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.sources.threads import torch_threads
from hvexport.targets.registry import TARGETS

WIDTH = 64
UNEVEN = np.geomspace(0.05, 20, WIDTH).astype(np.float32)


def uneven_model():
    """Its norm gives channels of very different sizes and offsets, which its weights undo."""
    return graph(
        f"""(float[64,{WIDTH}] x) => (float[64,{WIDTH}] y) {{
        a = LayerNormalization(x, scale, bias)
        y = MatMul(a, w) }}""",
        scale=UNEVEN,
        bias=3 * UNEVEN,
        w=random("w", (WIDTH, WIDTH)) / UNEVEN[:, None],
    )


def batch(name):
    return {
        "x": random(name, (64, 8)) @ random("mix", (8, WIDTH)) + 0.1 * random(name, (64, WIDTH))
    }


def lowered(model, target="onnxruntime", techniques=None, paired=True, make=batch):
    batches = [make(str(index)) for index in range(16)]
    calibration = calibrate(
        model, batches, batches[:4], techniques or Techniques(), outputs_of(model)
    )
    assignment = next(
        precision_assignments(calibration, TARGETS[target].cost_model, max_error=0.01)
    )
    result, integers = calibration.quantized(
        assignment.encodings, assignment.approximations, paired
    )
    TARGETS[target].lower(result, TARGETS[target].default_config("int8"), integers)
    return result


def error(model, target="onnxruntime", **switches):
    feeds = batch("unseen")
    got = run(lowered(model, target, Techniques(**switches)), feeds, target)
    return relative_error(got["y"], run(model, feeds)["y"])


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_equalising_rescues_uneven_channels(target):
    assert error(uneven_model(), target) < 0.01 < error(uneven_model(), target, equalize=False) / 10


def test_equalising_behind_a_norm_adds_no_operator():
    kinds = [node.op_type for node in lowered(uneven_model()).graph]
    assert kinds == ["LayerNormalization", "QuantizeLinear", "MatMulIntegerToFloat"]


@pytest.mark.parametrize("groups", [1, 8])
def test_compensated_rounding_beats_the_nearest(groups):
    weight = random("w", (16, 8 // groups, 3, 3))
    width = weight[0].size
    patches = random("p", (groups, 4000, 3)) @ random("m", (groups, 3, width))
    patches += 0.1 * random("n", patches.shape)
    covariance = torch.from_numpy(patches.transpose(0, 2, 1) @ patches / 4000)

    def output_error(covariance):
        whole, steps = round_weights(weight, groups, covariance, 4000, paired=True)
        difference = (whole * steps[:, None, None, None] - weight).reshape(groups, -1, width)
        return np.linalg.norm(patches @ difference.transpose(0, 2, 1))

    assert output_error(covariance) < 0.8 * output_error(None)


def test_bias_correction_removes_the_mean_error():
    model = graph(
        f"(float[64,{WIDTH}] x) => (float[64,{WIDTH}] y) {{ y = MatMul(x, w) }}", w=(WIDTH, WIDTH)
    )

    def offset(name):
        return {"x": 3 + random(name, (64, WIDTH))}

    def mean_error(correct):
        switches = Techniques(equalize=False, correct_bias=correct)
        result, feeds = lowered(model, techniques=switches, make=offset), offset("unseen")
        return np.abs((run(result, feeds)["y"] - run(model, feeds)["y"]).mean(0)).mean()

    assert mean_error(True) < mean_error(False) / 4


@given(st.integers(2, 9), st.sampled_from([1, 3]), st.floats(0, 3), st.booleans())
def test_neighbouring_products_cannot_saturate(channels, kernel, offset, compensate):
    weight = random("w", (5, channels, kernel, kernel)) + np.float32(offset)
    mixing = torch.from_numpy(random("c", (1, weight[0].size, weight[0].size)))
    whole, steps = round_weights(weight, 1, mixing @ mixing.mT if compensate else None, 999, True)
    as_kernels_read_them = whole.transpose(0, 2, 3, 1).reshape(5, -1)
    assert 255 * largest_pair_sums(as_kernels_read_them).max() <= 255 * PAIR_LIMIT < 2**15
    assert np.abs(whole).max() <= 127
    assert relative_error(whole * steps[:, None, None, None], weight) < 0.05


def test_int8_is_right_on_avx2_without_vnni(tmp_path):
    model = graph(
        f"(float[64,{WIDTH}] x) => (float[64,{WIDTH}] y) {{ y = MatMul(x, w) }}",
        w=1 + 0.1 * random("w", (WIDTH, WIDTH)),
    )

    def bright(name):
        return {"x": 10 + random(name, (64, WIDTH))}

    for paired in (True, False):
        result = lowered(model, "openvino", Techniques(equalize=False), paired, bright)
        (tmp_path / f"{paired}.onnx").write_bytes(file_bytes(result))
    np.savez(tmp_path / "case.npz", **bright("unseen"), **run(model, bright("unseen")))
    script = """import numpy, pathlib
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.backends.registry import open_session
case = numpy.load("case.npz")
for name in ("True.onnx", "False.onnx"):
    print(relative_error(open_session("openvino", pathlib.Path(name)).run(case)["y"], case["y"]))"""
    capped = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=capped)
    safe, unsafe = map(float, printed.split())
    assert safe < 0.01
    if unsafe < 0.05:
        pytest.skip("this processor does not saturate, even when capped")


@pytest.mark.parametrize("method", ["error", "percentile", "entropy"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_one_outlier_sets_the_range_only_by_min_max(method, symmetric):
    values = torch.cat([torch.from_numpy(random("v", 1000)), torch.tensor([40.0])])
    weights = torch.cat([torch.full((1000,), 1e5), torch.ones(1)])
    whole = Range(float(values.min()), 40.0)
    assert choose_range(values, weights, whole, symmetric, Criterion("minmax"))[0].high == 40
    chosen, _ = choose_range(values, weights, whole, symmetric, Criterion(method))
    assert 2 < chosen.high < 25 and (not symmetric or chosen.low == -chosen.high)


def test_statistics_keep_the_same_size_however_many_batches():
    model = uneven_model()

    def kept(count):
        batches = (batch(str(index)) for index in range(count))
        found = gather(model, find_points(model.graph), [], batches)[0]["w"]
        parts = [*vars(found.inputs).values(), *vars(found.moments).values()]
        return [len(part) if isinstance(part, list) else np.asarray(part).size for part in parts]

    assert kept(3) == kept(60)


@pytest.mark.parametrize(("groups", "width"), [(5, 9), (1, 384), (2, 1000)])
def test_moments_are_those_of_all_the_rows(groups, width):
    rows = 100 + random("rows", (groups, 900, 4)) @ random("mix", (groups, 4, width))
    moments = Moments()
    for part in np.split(rows, 9, axis=1):
        moments.add(torch.from_numpy(part))
    moments.flush()
    assert relative_error(moments.mean.numpy(), rows.mean(1)) < 1e-5
    expected = np.stack([np.cov(group.T, bias=True) for group in rows])
    assert relative_error(moments.covariance.numpy(), expected) < 1e-5


def test_the_file_does_not_depend_on_the_number_of_cores():
    def made_with(threads):
        model = graph(
            f"""(float[600,{WIDTH}] x) => (float[600,{WIDTH}] y) {{
            a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w) }}""",
            **dict.fromkeys("uvw", (WIDTH, WIDTH)),
        )
        with torch_threads(threads):
            result = lowered(model, make=lambda name: {"x": random(name, (600, WIDTH))})
        return [constant(value).tobytes() for value in result.graph.initializers.values()]

    assert made_with(1) == made_with(4)


def test_the_noisiest_layer_returns_to_float_first():
    model = graph(
        f"""(float[64,{WIDTH}] x) => (float[64,{WIDTH}] y) {{
        a = MatMul(x, loud)
        r = Tanh(x)
        b = MatMul(r, quiet)
        y = Add(a, b) }}""",
        loud=random("a", (WIDTH, WIDTH)),
        quiet=0.1 * random("b", (WIDTH, WIDTH)),
    )
    batches = [batch(str(index)) for index in range(8)]
    calibration = calibrate(model, batches, batches, Techniques(equalize=False), outputs_of(model))
    ladder = precision_assignments(calibration, TARGETS["tensorrt"].cost_model, max_error=0.2)
    assert [(list(step.encodings), step.share) for step in ladder] == [
        (["loud", "quiet"], 1.0),
        (["quiet"], 0.5),
    ]


def test_inputs_that_a_layout_reorders_cannot_saturate_either():
    model = graph(
        """(float[1,8,8,8] x) => (float[1,256] y) {
        a = Conv(x, mix)
        b = Relu(a)
        c = Flatten(b)
        y = MatMul(c, w) }""",
        mix=(8, 8, 1, 1),
        w=(512, 256),
    )

    def maps(name):
        return {"x": random(name, (1, 8, 8, 8))}

    result = lowered(model, make=maps)
    whole = next(constant(n.inputs[1]) for n in result.graph if n.op_type == "MatMulIntegerToFloat")
    assert largest_pair_sums(whole.T.astype(int)).max() <= PAIR_LIMIT
    assert relative_error(run(result, maps("0"))["y"], run(model, maps("0"))["y"]) < 0.03
