"""What `load` does when its first choice does not run here, or was made elsewhere."""

from dataclasses import replace

import pytest
from tiny_bundles import candidate, manifest_for, write_bundle

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.runtime.bundle import loading
from hvexport.runtime.bundle.folder import Bundle


def refused_by_onnxruntime(*names):
    """These files get an IR version from the future, as an old runtime sees a new file."""

    def edit(manifest, staging):
        for name in names:
            staging.path(name).write_bytes(b"\x08\x63" + staging.path(name).read_bytes()[2:])

    return edit


def test_a_candidate_that_does_not_load_gives_way_to_the_next(tmp_path, caplog):
    write_bundle(tmp_path, edit=refused_by_onnxruntime("onnxruntime/int8.onnx"))
    assert hvexport.load(tmp_path, "onnxruntime").candidate.key == "onnxruntime/fp32"
    (message,) = caplog.messages
    assert message.startswith("using onnxruntime/fp32, because onnxruntime/int8 does not run")
    assert "IR version" in message and "\n" not in message
    with pytest.raises(CheckFailed, match="cannot load"):
        hvexport.load(tmp_path, candidate="int8")


def test_a_runtime_that_loads_nothing_gives_way_unless_it_was_named(tmp_path, caplog):
    write_bundle(tmp_path, edit=refused_by_onnxruntime("onnxruntime/int8.onnx", "model.onnx"))
    assert hvexport.load(tmp_path).candidate.key == "openvino/fp32"
    assert len(caplog.messages) == 1
    with pytest.raises(CheckFailed, match="ONNX Runtime cannot load"):
        hvexport.load(tmp_path, "onnxruntime")


def test_without_reliable_timings_the_fused_kernels_come_first():
    stock = candidate("int8", "onnxruntime", "int8", "a.onnx", ms=1.0)
    manifest = manifest_for([stock, candidate("int8", "native", "int8", "b.so", ms=2.0)])
    assert loading.ranked_targets(manifest, None) == ["onnxruntime", "native"]
    assert loading.ranked_targets(replace(manifest, busy=True), None) == ["native", "onnxruntime"]


def test_a_damaged_file_or_a_bad_argument_is_not_hidden(tmp_path):
    write_bundle(tmp_path)
    with pytest.raises(InputError, match=r"^threads must be"):
        hvexport.load(tmp_path, threads=0)
    with pytest.raises(InputError, match="no provider 'Abacus'"):
        hvexport.load(tmp_path, "onnxruntime", device="Abacus")
    (tmp_path / "onnxruntime/int8.onnx").write_bytes(b"")
    with pytest.raises(InputError, match="hash mismatch"):
        hvexport.load(tmp_path)


@pytest.mark.parametrize(
    ("difference", "advice"),
    [
        ({"cpu": "another"}, 1),
        ({"instruction_sets": ["asimd"]}, 1),
        ({"cores": 99, "versions": {"onnxruntime": "0"}}, 0),
    ],
)
def test_another_kind_of_cpu_is_told_once_to_select(
    tmp_path, caplog, monkeypatch, difference, advice
):
    monkeypatch.setattr(loading, "_advised_builds", set())
    with Bundle(write_bundle(tmp_path)).editing() as manifest:
        for selection in manifest.selected.values():
            selection.machine = replace(selection.machine, **difference)
    hvexport.load(tmp_path, candidate="int8")
    assert not caplog.messages
    for _ in range(2):
        hvexport.load(tmp_path)
    assert len(caplog.messages) == caplog.text.count("`bench --select`") == advice
