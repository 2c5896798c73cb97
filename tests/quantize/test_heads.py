"""INT8 for decoders and detection heads, on the real runtimes."""

import random as randomness

import numpy as np
import pytest
from compiling import linux_only, sessions
from graphs import assert_left_alone, graph, inputs, ops, random, rewritten, run

from hvexport.graph.edit import constant
from hvexport.graph.files import file_bytes
from hvexport.quantize.assignment import precision_assignments
from hvexport.quantize.calibration import Techniques, calibrate
from hvexport.quantize.half import LIMITS, magnitudes, to_half
from hvexport.quantize.points import find_points, total_macs
from hvexport.quantize.probe import Probe
from hvexport.quantize.table import read_table, restore, table_text
from hvexport.rewrites.simplify import tidy
from hvexport.rewrites.transposed_convolutions import convert_transposed_convolutions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.registry import TARGETS

CPUS = ["onnxruntime", "openvino", pytest.param("native", marks=linux_only)]


def samples(model, count=6):
    return [
        {v.name: random(f"{v.name}{n}", list(v.shape)) for v in model.graph.inputs}
        for n in range(count)
    ]


def calibrated(model, batches=None):
    batches = batches or samples(model)
    return calibrate(model, batches, batches[:4], Techniques(), [])


def lowered(calibration, name, max_error=10):
    """By default the budget is so wide that every layer is quantized."""
    target = TARGETS[name]
    assignment = next(precision_assignments(calibration, target.cost_model, max_error))
    model, integers = calibration.quantized(assignment.encodings, {}, True, assignment.in_fours)
    target.lower(model, target.default_config("int8"), integers)
    return model


def opened(model, name):
    if name == "native":
        return sessions(model)[0]
    settings = TARGETS[name].settings("int8", {})
    return open_session(name, file_bytes(model), threads=1, settings=settings, profile=True)


def layer_precisions(session, feeds):
    kernels = session.profile(feeds, 1)
    kinds = ("conv", "fullyconnected", "matmul", "product")
    return sorted(k.precision for k in kernels if any(kind in k.op.lower() for kind in kinds))


def transposed(kernel, pad, extra, shape="1,32,16,20", groups=1):
    window = f"strides=[2,2], pads={[pad] * 4}, output_padding={[extra] * 2}, group={groups}"
    return graph(
        f"(float[{shape}] x) => (y) {{ a = ConvTranspose<{window}>(x, w, b) y = Relu(a) }}",
        w=(32, 32 // groups, kernel, kernel),
        b=(32,),
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_sub_pixel_convolution_equals_the_transposed_one(seed):
    pick = randomness.Random(seed).choice
    strides = pick(([1, 1], [2, 2], [2, 2], [3, 3], [2, 1]))
    kernel = [pick(range(s + (s > 2) * 3, 7)) for s in strides]
    window = f"strides={strides}, pads={[pick((0, 1, 2)) for _ in range(4)]}"
    window += f", output_padding={[pick(range(s)) for s in strides]}"
    shape = pick(["2,3,5,6", "batch,3,5,6", "1,3,height,width"][: 2 + (strides != [2, 1])])
    model = graph(
        f"(float[{shape}] x) => (y) {{ y = ConvTranspose<{window}>(x, w, b) }}",
        w=(3, 4, *kernel),
        b=(4,),
    )
    converted = model.clone()
    assert convert_transposed_convolutions(converted) == 1 and "ConvTranspose" not in ops(converted)
    feeds = inputs(model, batch=7)
    assert relative_error(run(converted, feeds)["y"], run(model, feeds)["y"]) < 1e-5


@pytest.mark.parametrize("name", CPUS)
@pytest.mark.parametrize("window", [(2, 0, 0), (3, 1, 1), (4, 1, 0)])
def test_a_transposed_convolution_gets_an_integer_kernel(window, name):
    model = transposed(*window)
    session, feeds = opened(lowered(calibrated(model), name), name), inputs(model)
    assert ops(model) == ["ConvTranspose", "Relu"]
    assert relative_error(session.run(feeds)["y"], run(model, feeds)["y"]) < 0.04
    assert layer_precisions(session, feeds) == ["int8"]


def test_a_grouped_or_sparse_transposed_convolution_stays_in_float():
    for model in (transposed(4, 1, 0, groups=32), transposed(1, 0, 1)):
        assert_left_alone(model, convert_transposed_convolutions)
        assert not calibrated(model).points


def shared_head():
    """The levels differ a hundredfold in range. The last is too small to quantize on its own."""
    levels = {"a": (12, 1.0), "b": (6, 100.0), "c": (3, 10.0)}
    given = ", ".join(f"float[1,32,{side},{side}] {n}" for n, (side, _) in levels.items())
    body = " ".join(
        f"{n}1 = Mul({n}, gain{n}) {n}2 = Conv<pads=[1,1,1,1]>({n}1, u) {n}3 = Relu({n}2) "
        f"y{n} = Conv<pads=[1,1,1,1]>({n}3, v)"
        for n in levels
    )
    uneven = np.geomspace(0.5, 2, 32).reshape(32, 1, 1)
    return graph(
        f"({given}) => (ya, yb, yc) {{ {body} }}",
        u=random("u", (32, 32, 3, 3)) / uneven,
        v=(32, 32, 3, 3),
        **{f"gain{n}": gain * uneven for n, (_, gain) in levels.items()},
    )


def stored_kernels(model):
    arrays = map(constant, model.graph.initializers.values())
    return [array.dtype for array in arrays if array.shape[1:] == (32, 3, 3)]


@pytest.mark.parametrize("name", CPUS)
def test_a_shared_head_has_a_range_for_each_level_and_stores_its_weights_once(name):
    model = shared_head()
    result, feeds = lowered(calibrated(model, samples(model, 12)), name, 0.01), inputs(model)
    session, expected = opened(result, name), run(model, feeds)
    assert stored_kernels(result) == [np.int8] * 2
    for output, got in session.run(feeds).items():
        assert relative_error(got, expected[output]) < 0.06, output
    assert layer_precisions(session, feeds) == ["int8"] * 6


def test_all_uses_of_a_weight_return_to_float_together():
    ladder = precision_assignments(calibrated(shared_head()), TARGETS["native"].cost_model, 0.2)
    assert [len(step.encodings) for step in ladder][-1] == 3


def test_large_equal_weights_are_stored_once():
    weight = random("w", (1100, 1000))
    other = np.concatenate([weight[:-1], -weight[-1:]])
    body = "a = MatMul(x, u) n = Neg(x) b = MatMul(n, v) c = MatMul(n, w)"
    model = graph(f"(float[1,1100] x) => (a, b, c) {{ {body} }}", u=weight, v=weight, w=other)
    assert list(rewritten(model, tidy).graph.initializers) == ["u", "w"]


TAILS = {
    "label map": "i = ArgMax<axis=1>(s) y = Cast<to=1>(i)",
    "top-k": "f = Reshape(s, flat) v, i = TopK(f, k) y = Gather(f, i)",
    "threshold": "m = Greater(s, zero) i = NonZero(m) t = Transpose(i) y = GatherND(s, t)",
    "in a branch": """y = If(yes) <
        then_branch = a () => (float[?] p) { f = Reshape(s, flat) m = Greater(f, zero)
                                             p = Compress(f, m) },
        else_branch = b () => (float[?] q) { q = Reshape(s, flat) }>""",
}


def with_tail(tail, output="y"):
    constants = {"flat": [-1], "k": [50], "zero": 0.0, "yes": np.array(True)}
    used = {name: value for name, value in constants.items() if name in tail}
    body = f"h = MatMul(x, u) s = MatMul(h, w) {tail}"
    return graph(f"(float[64,64] x) => ({output}) {{ {body} }}", u=(64, 64), w=(64, 64), **used)


@pytest.mark.parametrize("tail", TAILS)
def test_sensitivity_is_measured_before_a_selection(tail):
    expected = calibrated(with_tail("", "s")).sensitivities
    model = with_tail(TAILS[tail])
    assert calibrated(model).sensitivities == pytest.approx(expected, rel=0.6)


def test_a_layer_after_a_selection_is_measured_and_may_get_no_rows():
    model = graph(
        """(float[64,64] x) => (y) {
        h = MatMul(x, u) first = Gather<axis=1>(x, index) kept = Greater(first, zero)
        rows = Compress<axis=0>(h, kept) y = MatMul(rows, w) }""",
        u=(64, 64),
        w=(64, 64),
        index=np.int64(0),
        zero=0.0,
    )
    nothing = {"x": -np.abs(random("x", (64, 64)))}
    assert calibrated(model, [*samples(model, 2), nothing]).sensitivities["w"] > 0
    assert list(calibrated(model, [nothing]).points) == ["u"]


def test_the_mean_over_a_boxs_bins_stays_in_float():
    model = graph(
        "(float[1,16,4,8400] x) => (y) { p = Softmax<axis=1>(x) y = Conv(p, bins) }",
        bins=np.arange(16.0).reshape(1, 16, 1, 1),
    )
    assert total_macs(model.graph) > 500_000 and not find_points(model.graph)


def test_box_decoding_and_nms_stay_in_fp32_in_an_fp16_file():
    model = graph(
        """(float[1,64,64] x) => (y) {
        offsets = MatMul(x, u) boxes = Add(offsets, anchors)
        logits = MatMul(x, w) s = Sigmoid(logits) scores = Transpose<perm=[0,2,1]>(s)
        kept = NonMaxSuppression(boxes, scores, most) rows = Gather<axis=1>(kept, last)
        y = Gather<axis=1>(boxes, rows) }""",
        u=random("u", (64, 4)) / 64,
        w=random("w", (64, 1)) / 8,
        anchors=np.arange(64.0)[:, None] * 30 + [2000, 2000, 2010, 2010],
        most=[64],
        last=np.int64(2),
    )
    half, feeds = model.clone(), inputs(model)
    to_half(half, magnitudes(half, [feeds]), LIMITS[0])
    assert {n.outputs[0].dtype.name for n in half.graph if n.op_type == "MatMul"} == {"FLOAT16"}
    got, expected = (np.sort(run(own, feeds)["y"], 1) for own in (half, model))
    np.testing.assert_allclose(got, expected, atol=0.01)


def of_any_size():
    return graph(
        """(float[1,16,height,width] x) => (y) {
        a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, u) b = Relu(a) c = Conv(b, v)
        d = Reshape(c, tokens) e = Transpose<perm=[0,2,1]>(d) y = MatMul(e, w) }""",
        u=(32, 16, 3, 3),
        v=(32, 32, 1, 1),
        w=(32, 48),
        tokens=[1, 32, -1],
    )


def images(*sizes):
    return [{"x": random(str(size), (1, 16, *size))} for size in sizes]


@pytest.mark.parametrize("name", CPUS[:2])
def test_calibration_takes_images_of_different_sizes(name):
    model, (feeds,) = of_any_size(), images((37, 52))
    calibration = calibrated(model, images((40, 60), (60, 40), (20, 40), (80, 50), (33, 47)))
    session = opened(lowered(calibration, name), name)
    assert relative_error(session.run(feeds)["y"], run(model, feeds)["y"]) < 0.05
    assert layer_precisions(session, feeds) == ["int8"] * 3
    assert [key for key, point in calibration.points.items() if point.is_conv] == ["u"]


def test_a_table_keeps_the_sizes_that_the_cost_models_need(tmp_path):
    calibration = calibrated(of_any_size(), images((40, 60), (20, 40)))
    macs = {"u": 400 * 32 * 16 * 9, "v": 400 * 32 * 32, "w": 400 * 32 * 48}
    (file := tmp_path / "table.json").write_text(table_text(calibration, "", "", [], Probe([], {})))
    for own in (calibration, restore(read_table(file, "", []), of_any_size())[0]):
        assert {key: point.macs for key, point in own.points.items()} == macs
