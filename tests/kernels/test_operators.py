"""Each kernel at awkward shapes, against NumPy and ONNX Runtime.

The host puts a guard page after each block of memory, so an overrun of a block ends the test.
An overrun between two tensors shows as a wrong result.
"""

import random

import numpy as np
import onnx_ir as ir
import pytest
from compiling import BY_NAME, linux_only, quantized, sessions
from graphs import graph, inputs, run
from random_graphs import Program, random_graph

from hvexport.kernels.compiler import plan
from hvexport.kernels.interpreter import FUNCTIONS, interpret
from hvexport.kernels.match.builder import UnsupportedError
from hvexport.kernels.program import Copy
from hvexport.rewrites.pipeline import apply_rewrite, pipeline
from hvexport.runtime.tasks.output_error import relative_error

pytestmark = linux_only
WIDTHS, ROWS = (1, 3, 7, 16, 17, 33, 70, 131), (1, 2, 5, 9, 13, 49, 67, 250)


def linear(p, pick):
    shape = [pick(ROWS), pick(WIDTHS)]
    return shape, lambda x: p.emit("MatMul", x, p.weights(shape[1], pick(WIDTHS)))


def wide_linear(p, pick):
    """Large weights and few rows, so that threads share out the columns."""
    return [pick((1, 7, 50)), 390], lambda x: p.emit("MatMul", x, p.weights(390, pick((256, 263))))


def convolution(p, pick):
    groups, kernel = pick((1, 1, 2)), [pick((1, 2, 3)), pick((1, 3))]
    shape = [1, groups * pick((2, 3, 6, 9)), pick((7, 12)), pick((7, 13))]
    weights = p.weights(groups * pick(WIDTHS[:6]), shape[1] // groups, *kernel)
    window = {"strides": [pick((1, 2))] * 2, "dilations": [pick((1, 2))] * 2, "group": groups}
    pads = [pick((0, 1, 2)) for _ in range(4)]
    return feature_map(p, pick, shape, lambda x: p.emit("Conv", x, weights, pads=pads, **window))


def depthwise(p, pick):
    channels, size = pick(WIDTHS[1:]), pick((3, 5, 7))
    window = {"strides": [pick((1, 2))] * 2, "dilations": [pick((1, 2))] * 2, "group": channels}
    weights = p.weights(channels * pick((1, 1, 2)), 1, size, size)
    shape = [1, channels, pick((7, 10)), pick((7, 11, 16))]
    return feature_map(
        p, pick, shape, lambda x: p.emit("Conv", x, weights, pads=[size // 2] * 4, **window)
    )


def pool(p, pick):
    window = {"kernel_shape": [3, pick((2, 3))], "strides": [2, pick((1, 2))], "pads": [1] * 4}
    kind = pick(("MaxPool", "AveragePool"))
    return feature_map(p, pick, [1, pick(WIDTHS), 9, 8], lambda x: p.emit(kind, x, **window))


def resize(p, pick):
    scales, mode = np.array([1, 1, 2, 1.5]), pick(("linear", "nearest", "cubic"))
    shape = [1, pick(WIDTHS), 5, 6]
    return feature_map(p, pick, shape, lambda x: p.emit("Resize", x, "", scales, mode=mode))


def any_resize(p, pick):
    """Up or down, by any ratio, with the coordinates that PyTorch's modes export."""
    mode, corners = pick(
        [("linear", name) for name in ("half_pixel", "pytorch_half_pixel", "align_corners")]
        + [("nearest", "asymmetric"), ("nearest", "half_pixel")]
    )
    shape = [1, pick(WIDTHS), pick((1, 2, 3, 6, 13)), pick((1, 3, 7, 20))]
    sizes = [*shape[:2], pick((1, 4, 7, 31)), pick((2, 5, 16, 33))]
    how = {"mode": mode, "coordinate_transformation_mode": corners, "nearest_mode": "floor"}
    after = pick(("Sigmoid", "Neg"))  # one that ends the model is computed in another order

    def operator(x):
        return p.emit(after, p.emit("Resize", x, "", "", sizes, **how))

    return feature_map(p, pick, shape, operator)


def transposed(p, pick):
    rank, groups = pick((1, 2, 2, 2)), pick((1, 1, 2, 5))
    shape = [1, groups * pick((1, 3, 8)), *(pick((4, 7)) for _ in range(rank))]
    weights = p.weights(shape[1], pick(WIDTHS[:5]), *(pick((1, 2, 3, 4)) for _ in range(rank)))
    strides = [pick((1, 2, 2, 3)) for _ in range(rank)]
    window = {
        "strides": strides,
        "dilations": [pick((1, 1, 2))] * rank,
        "pads": [pick((0, 1)) for _ in range(2 * rank)],
        "output_padding": [pick(range(stride)) for stride in strides],
    }
    bias = p.weights(groups * weights.shape[1])

    def operator(x):
        return p.emit("ConvTranspose", x, weights, bias, group=groups, **window)

    return feature_map(p, pick, shape, operator) if rank == 2 else (shape, operator)


def label_map(p, pick):
    """After a Relu, many values tie."""
    how = {"axis": pick((1, 1, -1)), "keepdims": pick((0, 1)), "select_last_index": pick((0, 0, 1))}
    kind, to = pick(("ArgMax", "ArgMin")), pick(("UINT8", "INT32", "INT64", "FLOAT"))

    def operator(x):
        return p.emit("Cast", p.emit(kind, p.emit("Relu", x), **how), to=int(ir.DataType[to]))

    return feature_map(p, pick, [1, pick((*WIDTHS, 300)), pick((1, 9)), pick((5, 37))], operator)


def norm(p, pick):
    shape = [pick(ROWS), pick(WIDTHS[2:])]
    terms = p.weights(shape[1]), p.weights(shape[1])
    return shape, lambda x: p.emit("LayerNormalization", x, *terms)


def instance_norm(p, pick):
    shape, terms = [1, 6, pick((5, 96)), 14], (p.weights(6), p.weights(6))
    return feature_map(p, pick, shape, lambda x: p.emit("InstanceNormalization", x, *terms))


def reduction(p, pick):
    kind = pick(("ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2", "ReduceSum"))
    return [pick(ROWS), pick(WIDTHS)], lambda x: p.emit(kind, x, [pick((0, 1))])


def softmax(p, pick):
    return [pick(ROWS), pick(WIDTHS)], lambda x: p.emit("Softmax", x, axis=pick((0, 1)))


def batched_product(p, pick):
    shape = [3, pick(ROWS[:7]), pick(WIDTHS)]
    return shape, lambda x: p.emit("MatMul", x, p.emit("Transpose", x, perm=[0, 2, 1]))


def attention(p, pick):
    queries, size = pick((1, 7, 16, 49, 70, 130)), pick((1, 3, 4, 8, 13, 24))
    keys = min(pick((1, 5, 49)), queries)

    def attend(x):
        key = p.emit("Slice", p.emit("Tanh", x), [0], [keys], [1])
        scores = p.emit("MatMul", x, p.emit("Transpose", key, perm=[0, 2, 1]))
        if pick((True, False)):
            scores = p.emit("Add", scores, p.weights(3, queries, keys))
        return p.emit("MatMul", p.emit("Softmax", scores), p.emit("Slice", x, [0], [keys], [1]))

    return [3, queries, size], attend


def feature_map(p, pick, shape, operator):
    """Half of the time, the input is stored channels-last, as a layer would leave it."""
    if pick((True, False)):
        return shape, operator
    stored = [shape[axis] for axis in (0, 2, 3, 1)]
    return stored, lambda x: operator(p.emit("Transpose", x, perm=[0, 3, 1, 2]))


def several(makers, seed, count):
    """Independent cases in one graph, since linking takes longer than a small kernel does."""
    p = Program(chooser := random.Random(seed))
    given, results = [], []
    for n, make in enumerate(makers * count):
        shape, body = make(p, chooser.choice)
        given.append(f"float{shape} x{n}")
        results.append(body(f"x{n}"))
    signature = f"({', '.join(given)}) => ({', '.join(results)})"
    return graph(f"{signature} {{ {' '.join(p.lines)} }}", **p.constants)


def assert_compiles(model, name, tolerance=2e-5):
    feeds = inputs(model)
    expected, results = run(model, feeds), [s.run(feeds) for s in sessions(model, name, (1, 2, 3))]
    for output, wanted in expected.items():
        assert results[0][output].shape == wanted.shape
        assert results[0][output].dtype == wanted.dtype
        assert relative_error(results[0][output], wanted) < tolerance, output
        for other in results[1:]:
            np.testing.assert_array_equal(other[output], results[0][output])


OTHERS = [pool, resize, norm, instance_norm, reduction, softmax, batched_product]
KINDS = [[linear, wide_linear], [convolution], [depthwise], [attention], OTHERS]
KINDS += [[any_resize, transposed, label_map]]


@pytest.mark.parametrize("name", ["avx512", "avx2", "neon_dot"])  # one of each vector width
@pytest.mark.parametrize("makers", KINDS, ids=lambda makers: makers[0].__name__)
def test_float_kernels_are_exact_at_any_shape_and_thread_count(makers, name):
    assert_compiles(several(makers, name, max(10 // len(makers), 3)), name)


@pytest.mark.parametrize("make", [any_resize, transposed, label_map])
def test_the_matcher_covers_a_decoders_operators(make):
    model = several([make], 0, 60)
    feeds = inputs(model)
    results = interpret(plan(model.clone()).layout.program, list(feeds.values()))
    for got, (name, wanted) in zip(results, run(model, feeds).items(), strict=True):
        assert got.dtype == wanted.dtype and relative_error(got, wanted) < 2e-5, name


@pytest.mark.parametrize("name", BY_NAME)
def test_int8_products_match_numpy(name):
    model = quantized(several([linear, wide_linear, convolution], name, 4))
    feeds, program = inputs(model), plan(model.clone()).layout.program
    assert program.is_quantized
    expected = interpret(program, list(feeds.values()))
    (session,) = sessions(model, name, (3,))
    for got, wanted, standard in zip(
        session.run(feeds).values(), expected, run(model, feeds).values(), strict=True
    ):
        assert relative_error(got, wanted) < 1e-3  # a value on a tie may round the other way
        assert relative_error(got, standard) < 1e-2


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_compile_before_and_after_the_rewrites(seed):
    model = random_graph(random.Random(seed))
    for step in pipeline() if seed % 2 else ():
        apply_rewrite(model, step)
    assert_compiles(model, None)


@pytest.mark.parametrize("seed", range(100, 250))
def test_the_matcher_keeps_what_a_random_graph_computes(seed):
    model = random_graph(random.Random(seed))
    feeds = inputs(model, batch=1)
    (got,) = interpret(plan(model.clone()).layout.program, list(feeds.values()))
    assert relative_error(got, run(model, feeds)["y"]) < 2e-5


@pytest.mark.parametrize(("int8", "tolerance"), [(False, 3e-6), (True, 2e-3)])
def test_functions_are_accurate_over_their_whole_range(int8, tolerance):
    names = ["Exp", "Erf", "Tanh", "Sigmoid", "Gelu"]
    body = " ".join(f"y{name} = {name}(x)" for name in names)
    body += " u = Mul(x, one) s = Sigmoid(u) ySilu = Mul(s, u)"
    names.append("Silu")
    outputs = ", ".join(f"y{name}" for name in names)
    model = graph(
        f"(float[1,4001] x) => ({outputs}, z) {{ {body} z = MatMul(x, w) }}", w=(4001, 2), one=1.0
    )
    sizes = np.concatenate([np.linspace(0, 9, 1500), np.geomspace(1e-6, 1e4, 500)])
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)[None]
    got = sessions(quantized(model) if int8 else model)[0].run({"x": x})
    for name in names:
        kept = ~(np.abs(x) > 20) if name == "Exp" else np.ones_like(x, bool)
        expected = FUNCTIONS[name.lower()](x[kept].astype(float))
        np.testing.assert_allclose(got[f"y{name}"][kept], expected, tolerance, tolerance)


def test_an_operator_without_a_kernel_is_named_with_its_module():
    with pytest.raises(UnsupportedError, match="CumSum in module block0: there is no kernel"):
        plan(graph("(float[2,3] x) => (y) { y = CumSum(x, axis) }", axis=np.int64(1)))


def test_upsampled_logits_are_transposed_before_they_reach_their_full_size():
    body = 'logits = Conv(x, w) y = Resize<mode="linear">(logits, "", scales)'
    scales = np.array([1.0, 1, 4, 4])
    model = graph(f"(float[1,8,10,12] x) => (y) {{ {body} }}", w=(5, 8, 1, 1), scales=scales)
    copies = [op.rows * op.width for op in plan(model).layout.program.operators if type(op) is Copy]
    assert max(copies) == 5 * 10 * 48


def test_an_mlps_hidden_tensor_is_never_stored_whole():
    body = "h = MatMul(x, a) g = Gelu(h) o = MatMul(g, b) y = Add(o, x)"
    planned = plan(graph(f"(float[900,16] x) => (y) {{ {body} }}", a=(16, 256), b=(256, 16)))
    phases, layout = planned.phases, planned.layout
    assert [[len(task.operators) for task in phase] for phase in phases] == [[2]]
    assert layout.arena_bytes < 900 * 256
