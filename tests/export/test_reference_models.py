"""The reference models, exported and built for real."""

import pytest

import hvexport
from hvexport.zoo.catalog import CATALOG

SMALL = ("mixformer-b1", "transcnn-small", "hat-net-tiny")
MODELS = [pytest.param(name, marks=[pytest.mark.slow] * (name not in SMALL)) for name in CATALOG]


def assert_exact_at_low_rank(name, folder, **options):
    graph = hvexport.export_onnx(name, folder / "model.onnx", **options).graph
    assert not graph.skipped and graph.after.rank <= 5 < graph.before.rank
    assert set(graph.errors) == {"onnxruntime", "openvino"} and max(graph.errors.values()) < 1e-4
    return graph


@pytest.mark.parametrize("name", MODELS)
def test_export(name, tmp_path):
    assert_exact_at_low_rank(name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOG)
def test_export_with_a_dynamic_batch(name, tmp_path):
    assert_exact_at_low_rank(name, tmp_path, batch="dynamic")


def test_a_busy_machine_does_not_get_a_slower_graph(tmp_path, busy_machine):
    graph = assert_exact_at_low_rank("hat-net-tiny", tmp_path)
    assert "long-norms" not in [step.name for step in graph.rewrites]


def test_export_with_padded_windows(tmp_path):
    assert_exact_at_low_rank("mixformer-b1", tmp_path, size="256x320")


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("mixformer-b1", 1),
        pytest.param("transcnn-small", 1, marks=pytest.mark.slow),
        ("hat-net-tiny", "dynamic"),
    ],
)
@pytest.mark.parametrize(
    "args", [["depths=(1,1,1,1)"], pytest.param([], marks=pytest.mark.slow)], ids=["short", "whole"]
)
def test_tensorrt_engines(name, batch, args, tmp_path):
    precisions = ["fp32", "fp16", "int8"]
    options = {"target": "tensorrt", "precision": precisions, "batch": batch, "args": args}
    if args:  # tuning builds three times as many engines, so it is left to the slow cases
        options["tuning"] = {f"tensorrt/{precision}": {} for precision in precisions}
    built = hvexport.build(name, tmp_path / "b", **options)
    assert [item.name for item in built.manifest.kept] == precisions
    assert all(item.files[1].endswith(".engine") for item in built.manifest.kept)
    assert built.manifest.kept[-1].int8_share > 0.5
