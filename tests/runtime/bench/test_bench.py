import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from tiny_bundles import write_bundle

import hvexport
from hvexport import InputError
from hvexport.runtime.bench import selection
from hvexport.runtime.bench.results import read_result
from hvexport.runtime.bundle.folder import Bundle

both = pytest.mark.parametrize("target", ["onnxruntime", "openvino"])


def test_every_combination_is_measured_and_the_manifest_left_alone(tmp_path):
    before = (write_bundle(tmp_path, "batch", frames=True) / "bundle.json").read_bytes()
    result = hvexport.bench(tmp_path, targets=["openvino"], threads=1, batches=[1, 3], seconds=0)
    own = [item for item in result.measurements if not item.is_reference]
    assert [(item.threads, item.batch) for item in own] == [(1, 1), (1, 3)]
    for item in own:
        assert item.throughput == pytest.approx(1e3 * item.batch / item.latency.p50_ms)
        assert item.peak_mb and item.load_s and item.speedup and item.modules
        assert item.facts["float_precision"] == "fp32"
    assert read_result(*(tmp_path / "results").iterdir()) == result
    assert (tmp_path / "bundle.json").read_bytes() == before


def test_select_replaces_a_candidate_that_fails_here(tmp_path):
    write_bundle(tmp_path, gain=1.5)
    result = hvexport.bench(tmp_path, targets=["onnxruntime"], seconds=0)
    assert not result.passed
    assert result.measurements[2].failures
    assert result.measurements[2].latency is None
    assert hvexport.bench(
        tmp_path, targets=["onnxruntime"], threads=1, seconds=0, select=True
    ).passed
    model = hvexport.load(tmp_path, "onnxruntime")
    assert (model.candidate.name, model.session.facts["threads"]) == ("fp32", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": 4}, "fixed at batch 1"),
        ({"threads": [1, 0]}, "threads must be"),
        ({"device": "NPU.9"}, "no device 'NPU.9'"),
        ({"provider": "Abacus"}, "no provider 'Abacus'"),
        ({"output": "bundle.json"}, "cannot go to"),
        ({"ssh": "-oProxyCommand=true"}, "not a host"),
    ],
)
def test_refusals(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(write_bundle(tmp_path))
    with pytest.raises(InputError, match=message):
        hvexport.bench(tmp_path, **options)


def check_device_python(python, target, folder, env=None):
    """Run bench.pyz --select, and then an application that imports from it."""
    bundle = write_bundle(folder / "a bundle")
    command = [*python, bundle / "bench.pyz", "--seconds=0", "--select", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert list(result["fastest"]) == [target]
    assert len(result["skipped"]) == 1
    assert result["measurements"][-1]["modules"], result["notes"]
    assert Bundle(bundle).manifest.selected[target].by == "bench"
    application = (
        "import sys; sys.path.insert(0, 'bench.pyz'); import hvexport, numpy\n"
        "assert 'bench.pyz' in hvexport.__file__; model = hvexport.load('.')\n"
        "x = model.preprocessing.normalise(numpy.full((1, 8, 8, 3), [0, 255, 0], 'uint8'))\n"
        "print(model.labels[model(x).argmax()])"
    )
    output = subprocess.check_output([*python, "-c", application], text=True, env=env, cwd=bundle)
    assert output == "green\n"
    return result


@both
def test_bench_pyz_needs_only_numpy_and_one_runtime(tmp_path, target):
    point = tmp_path / "site"
    point.mkdir()
    for name in ("numpy", target):
        (point / name).symlink_to(Path(find_spec(name).origin).parent)
    # With -S there are no installed packages, but the profiling process starts without it.
    env = {**os.environ, "PYTHONPATH": str(point)}
    check_device_python([sys.executable, "-S"], target, tmp_path, env)


def test_results_replace_only_earlier_results(tmp_path):
    bundle, file = write_bundle(tmp_path / "bundle"), tmp_path / "net.baseline.json"
    options = {"targets": ["openvino"], "seconds": 0, "output": file}
    file.write_text('{"format": "hvexport-baseline"}')
    with pytest.raises(InputError, match="not a bench result"):
        hvexport.bench(bundle, **options)
    assert "baseline" in file.read_text()
    file.write_text("")
    for _ in range(2):
        assert hvexport.bench(bundle, **options) == read_result(file)


def test_two_selections_at_once_are_both_kept(tmp_path, monkeypatch):
    write_bundle(tmp_path)
    measure = selection.measure

    def overtaken(bundle, options):
        if options.targets == ["onnxruntime"]:
            hvexport.bench(tmp_path, targets=["openvino"], seconds=0, select=True)
        return measure(bundle, options)

    monkeypatch.setattr(selection, "measure", overtaken)
    hvexport.bench(tmp_path, targets=["onnxruntime"], seconds=0, select=True)
    assert [choice.by for choice in Bundle(tmp_path).manifest.selected.values()] == ["bench"] * 2


def test_a_busy_machine_ranks_nothing(tmp_path, busy_machine):
    write_bundle(tmp_path)
    result = hvexport.bench(tmp_path, targets=["onnxruntime"], threads=2, seconds=0, select=True)
    assert result.busy and not any(item.speedup for item in result.measurements)
    assert "other work was using the cores" in str(result) and "speed-up" not in str(result)
    chosen = Bundle(tmp_path).manifest.selected["onnxruntime"]
    assert (chosen.candidate, chosen.latency_ms) == ("int8", None)


def test_other_processes_on_every_core_are_noticed(quiet_machine):
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    cores = len(os.sched_getaffinity(0))
    others = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(3 * cores)]
    try:
        for other in others:
            other.stdout.readline()
        assert quiet_machine(cores) < 0.8
    finally:
        for other in others:
            other.kill()
            other.communicate()
