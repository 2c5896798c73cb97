"""What users stored with a release opens whole. `v1` is from version 0.1.0."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import hybrids
import numpy as np
import pytest
import torch

import hvexport
from hvexport.build.recipe import read_recipe
from hvexport.options.model import ModelOptions
from hvexport.quantize.table import read_table
from hvexport.regression.baseline import read_baseline
from hvexport.regression.recipe_check import check_recipe
from hvexport.runtime.bench.results import read_result
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.records import to_json
from hvexport.sources.source import open_source

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")


def lost(stored, read, at=""):
    """The places at which `read` does not hold what was stored."""
    if isinstance(stored, dict) and isinstance(read, dict):
        return [
            place
            for key in stored
            for place in lost(stored[key], read.get(key, ...), f"{at}.{key}")
        ]
    if isinstance(stored, list) and isinstance(read, list) and len(stored) == len(read):
        return [place for pair in zip(stored, read, strict=True) for place in lost(*pair, at)]
    return [] if stored == read else [at]


def test_no_stored_value_is_lost(released):
    table = json.loads((released / "bundle/calibration.json").read_bytes())
    readers = {
        "bundle/bundle.json": lambda path: Bundle(path).manifest,
        "bundle/calibration.json": lambda p: read_table(
            p, table["weights_hash"], table["preprocessing"]
        ),
        "bench.json": read_result,
        "net.baseline.json": read_baseline,
    }
    for name, read in readers.items():
        stored = json.loads((released / name).read_bytes())
        assert stored["format_version"] == 1
        missing = lost(stored, to_json(read(released / name)))
        assert set(missing) <= {".format", ".format_version", ".digest"}, name


def test_a_bundle_runs_and_gains_roles_and_a_task(released):
    manifest = Bundle(released / "bundle").manifest
    assert (manifest.task.name, manifest.task.label_count) == ("classification", 3)
    assert [item.key for item in manifest.candidates if item.is_unoptimized] == [
        "onnxruntime/plain",
        "openvino/plain",
    ]
    assert manifest.kept[-1].roles == ["model", "weights"]
    images = hybrids.write_images(released / "val", 12, seed=3)
    assert hvexport.verify(released / "bundle").passed
    assert hvexport.verify(released / "bundle", images).candidates[0].accuracy.agreement == 1
    with open_source(f"{released}/net.py:make", ModelOptions(size=16)) as source:
        for item in manifest.kept:
            model = hvexport.load(released / "bundle", item.target, candidate=item.name)
            x = model.preprocess(images / "red/0.png")
            expected = source.module(torch.tensor(x)).detach()
            np.testing.assert_allclose(model(x), expected, atol=0.01)
    (answer,) = hvexport.predict(released / "bundle", images / "red/0.png").predictions
    assert answer.classes[0].label == manifest.labels[expected.argmax()]
    report = hvexport.write_report(
        [released / "bundle", released / "bench.json"], released / "r.md"
    )
    assert "openvino/int8" in report.read_text()


def test_its_own_runtime_still_reads_a_bundle_after_a_new_selection(released):
    assert hvexport.bench(released / "bundle", threads=1, seconds=0, select=True).selected
    command = [sys.executable, released / "bundle/bench.pyz", "--seconds=0", "--target=openvino"]
    done = subprocess.run([*command, "--select"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert hvexport.load(released / "bundle").candidate.roles


def test_a_recipe_with_its_table_passes_against_its_baseline(released):
    assert read_recipe(released / "net.toml").options["budget"].int8_error == 0.15
    result = check_recipe(released / "net.toml")
    assert not result.failures and "holds no class names" in str(result)


def test_an_onnx_file_brings_its_metadata(released):
    result = hvexport.export_onnx(released / "bundle/model.onnx", released / "again.onnx")
    assert (result.labels, result.preprocessing.size) == (("blue", "green", "red"), (16, 16))
