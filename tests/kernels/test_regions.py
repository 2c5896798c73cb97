"""Cutting graphs into regions, and running those as custom operators of ONNX Runtime."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import onnx_ir as ir
import pytest
from compiling import linux_only, quantized
from graphs import graph, inputs, ops, run
from hypothesis import given, settings
from hypothesis import strategies as st

from hvexport.graph.temporary_model import TemporaryModel
from hvexport.kernels.regions import find_regions
from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.targets.native.target import own_instruction_set
from hvexport.targets.plugins import write_custom_operators

pytestmark = linux_only
SQUARE = dict.fromkeys(("u", "v", "w"), (24, 24))
CHAIN = """(float[batch, 300, 24] x) => (float[batch, 300, 24] y) {
    a = MatMul(x, u)  b = CumSum(a, axis)  c = MatMul(b, v)  y = Add(c, a) }"""


def compiled(model, folder):
    lowered = TemporaryModel(model.clone(), folder)
    written = write_custom_operators(lowered, [own_instruction_set()], folder / "fused")
    return [ModelFile(role, path) for path, role in written.items()]


def check(model, folder, tolerance=1e-5):
    """Returns the operators that the runtime was left with, and "fused" for each region."""
    files = compiled(model, folder)
    session = open_session("onnxruntime", files, threads=2, timed=False)
    for batch in (1, 3):
        expected, got = run(model, inputs(model, batch)), session.run(inputs(model, batch))
        for name in expected:
            assert relative_error(got[name], expected[name]) < tolerance
    return ["fused" if op.startswith("Fused") else op for op in ops(ir.load(files[0].content))]


def test_an_operator_with_no_kernel_stays_between_two_regions(tmp_path):
    assert check(graph(CHAIN, axis=1, **SQUARE), tmp_path) == ["fused", "CumSum", "fused"]


def test_quantizers_stay_with_their_layers(tmp_path):
    model = quantized(graph(CHAIN, axis=1, **SQUARE))
    assert check(model, tmp_path, 1e-3) == ["fused", "CumSum", "fused"]


def test_a_tail_of_varying_length_and_a_branch_stay_in_the_runtime(tmp_path):
    text = """(float[40, 24] x) => (float[n, 24] kept, float[40, 24] y, int64[40, 1] best) {
        a = MatMul(x, u)  best = ArgMax<axis=1>(a)  s = ReduceMax<keepdims=0>(a, last)
        m = Greater(s, limit)  kept = Compress<axis=0>(a, m)
        r = Relu(a)  total = ReduceSum<keepdims=0>(s)  any = Greater(total, limit)
        z = If<then_branch = t () => (float[40, 24] p) { p = Neg(r) },
               else_branch = e () => (float[40, 24] q) { q = Abs(r) }>(any)
        y = MatMul(z, v) }"""
    left = check(graph(text, last=[1], limit=9.0, **SQUARE), tmp_path)
    assert sorted(left) == ["Compress", "Greater", "Greater", "If", "MatMul", "fused"]


def test_an_operator_that_mixes_the_samples_of_a_batch_stays_in_the_runtime(tmp_path):
    text = """(float[batch, 24] x) => (float[batch, 24] y) {
        a = MatMul(x, u)  m = ReduceMean(a, first)  b = Sub(a, m)  y = MatMul(b, v) }"""
    assert check(graph(text, first=[0], **SQUARE), tmp_path) == ["fused", "ReduceMean", "fused"]


def test_a_varying_size_or_a_lack_of_products_gives_no_region():
    varying = "(float[1, n, 24] x) => (float[1, n, 24] y) { y = MatMul(x, u) }"
    assert not find_regions(graph(varying, **SQUARE))
    assert not find_regions(graph("(float[8] x) => (float[8] y) { y = Relu(x) }"))


@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_any_mix_of_covered_and_other_operators_computes_the_same(seed):
    random, lines = Random(seed), ["t0 = MatMul(x, u)"]
    forms = ["MatMul({}, v)", "Add({}, {})", "Tanh({})", "CumSum({}, axis)", "Trilu({})"]
    for n in range(1, 12):
        earlier = (f"t{random.randrange(n)}" for _ in range(2))
        lines.append(f"t{n} = {random.choice(forms).format(*earlier)}")
    lines.append(f"y = Concat<axis=1>({', '.join(f't{n}' for n in range(12))})")
    text = f"(float[batch, 5, 24] x) => (float[batch, 60, 24] y) {{ {'  '.join(lines)} }}"
    with tempfile.TemporaryDirectory() as folder:
        assert "MatMul" not in check(graph(text, axis=1, **SQUARE), Path(folder), 1e-4)


def test_results_are_equal_at_any_thread_count_and_for_calls_that_overlap(tmp_path):
    model = graph(CHAIN, axis=1, **SQUARE)
    files, feeds = compiled(model, tmp_path), [inputs(model, n % 3 + 1) for n in range(24)]
    alone = list(map(open_session("onnxruntime", files, threads=1).run, feeds))
    for threads in (2, 5):
        with ThreadPoolExecutor(4) as callers:
            results = callers.map(open_session("onnxruntime", files, threads=threads).run, feeds)
            assert all(np.array_equal(a["y"], b["y"]) for a, b in zip(results, alone, strict=True))


def test_damaged_weights_or_another_models_library_are_errors(tmp_path):
    model = graph(CHAIN, axis=1, **SQUARE)
    files = compiled(model, tmp_path)
    damaged = ir.load(files[0].content)
    weights = max(damaged.graph.initializers.values(), key=lambda value: value.const_value.size)
    weights.const_value = ir.tensor(weights.const_value.numpy()[::-1].copy(), name=weights.name)
    ir.save(damaged, files[0].content)
    with pytest.raises(SessionError, match="weights are damaged"):
        open_session("onnxruntime", files).run(inputs(model))
    (other := tmp_path / "other").mkdir()
    theirs = compiled(graph(CHAIN.replace("Add", "Sub"), axis=1, **SQUARE), other)
    with pytest.raises(SessionError, match="FusedRegion"):
        open_session("onnxruntime", [theirs[0], files[1]])
