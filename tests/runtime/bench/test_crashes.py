"""A model that kills its process costs only itself."""

import os
from dataclasses import replace

import pytest
from tiny_bundles import write_bundle

import hvexport

# Only child processes read this file, so the test's own process would run the model and pass it.
ABORTING_RUNTIME = """
import os, onnxruntime

load = onnxruntime.InferenceSession.__init__

def load_or_abort(self, model, *arguments, **options):
    if str(model).endswith({name!r}):
        os.kill(os.getpid(), 9)
    load(self, model, *arguments, **options)

onnxruntime.InferenceSession.__init__ = load_or_abort
"""


@pytest.fixture
def crash_on(tmp_path, monkeypatch):
    def install(name):
        (tmp_path / "sitecustomize.py").write_text(ABORTING_RUNTIME.format(name=name))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_bench_goes_on_and_selects_another(tmp_path, crash_on):
    bundle = write_bundle(tmp_path / "bundle")
    crash_on("int8.onnx")
    result = hvexport.bench(bundle, seconds=0, select=True)
    failed = {item.key: item.failures for item in result.measurements if not item.latency}
    assert failed == {"onnxruntime/int8": ["it crashed the runtime (Killed)"]}
    assert result.passed and hvexport.load(bundle, "onnxruntime").candidate.name == "fp32"


def test_verify_takes_its_reference_from_another_runtime(tmp_path, crash_on):
    def built_elsewhere(manifest, _):
        manifest.machine = replace(manifest.machine, cpu="another")

    bundle = write_bundle(tmp_path / "bundle", edit=built_elsewhere)
    crash_on("model.onnx")
    result = hvexport.verify(bundle)
    assert [item.accuracy.passed for item in result.candidates] == [False, True, True]
    assert "FAIL: it crashed the runtime" in str(result)
