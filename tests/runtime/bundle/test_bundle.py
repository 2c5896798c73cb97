import json
import resource
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_bundles import candidate, manifest_for, write_bundle

import hvexport
from hvexport import InputError
from hvexport.build.staging import stage_bundle
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.records import dumps, from_json, to_json
from hvexport.runtime.table import result_text

MANIFEST = manifest_for([candidate("a", "openvino", "fp32", "a")])


@pytest.fixture
def folder(tmp_path):
    return write_bundle(tmp_path / "bundle")


def names(folder):
    return [path.name for path in folder.iterdir()]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def edit_manifest(folder, change):
    data = json.loads((folder / "bundle.json").read_text())
    change(data)
    (folder / "bundle.json").write_text(json.dumps(data))


def test_a_manifest_reads_back_the_same_from_strict_json():
    manifest = manifest_for([candidate("int8", "openvino", "int8", "a", error=float("inf"))])
    data = json.loads(dumps(manifest), parse_constant=pytest.fail)
    assert from_json(Manifest, data, "it") == manifest


@given(st.data(), st.none() | st.booleans() | st.integers() | st.text("ab") | st.just([1]))
def test_any_damage_to_a_manifest_is_an_input_error(data, value):
    node = whole = to_json(MANIFEST)
    while True:
        key = data.draw(st.sampled_from(list(node if isinstance(node, dict) else range(len(node)))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.booleans())):
            break
        node = node[key]
    node[key] = value
    with suppress(InputError):
        assert isinstance(from_json(Manifest, whole, "it"), Manifest)


def test_a_bundle_can_be_moved_and_saved_by_windows(folder):
    moved = folder.rename(folder.with_name("möved"))
    manifest = moved / "bundle.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes().replace(b"\n", b"\r\n"))
    bundle = Bundle(moved)
    bundle.check_files()
    assert len(bundle.samples()) == 2
    assert names(moved.parent) == ["möved"]


@pytest.mark.parametrize("name", ["model.onnx", "openvino/fp32.bin", "bench.pyz", "bundle.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        Bundle(folder).check_files()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(format_version=99), "format version 99.*upgrade"),
        (lambda data: data["preprocessing"].update(crop=0.5), "was edited"),
        (lambda data: data["candidates"][0].update(files=["../model.onnx"]), "outside"),
        (lambda data: data["hashes"].update({"/model.onnx": ""}), "outside"),
        (lambda data: data["candidates"][2].update(settings={"CACHE_DIR": "x"}), "names a path"),
        (lambda data: data["inputs"][0].pop("shape"), r"inputs\[0\].shape is missing"),
    ],
)
def test_an_edited_manifest_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(InputError, match=message):
        Bundle(folder)


def test_a_link_out_of_the_bundle_is_refused(folder):
    (folder / "model.onnx").symlink_to((folder / "model.onnx").rename(folder.parent / "other"))
    with pytest.raises(InputError, match="outside"):
        Bundle(folder)


def test_a_rebuild_drops_our_old_files_and_keeps_the_users(folder):
    (folder / "openvino/notes.txt").write_text("mine")
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("nowhere")

    def without_openvino(manifest, _):
        del manifest.candidates[2:], manifest.selected["openvino"]

    write_bundle(folder, edit=without_openvino)
    assert names(folder / "openvino") == ["notes.txt"]
    assert (folder / "empty").is_dir()
    assert (folder / "link").readlink() == Path("nowhere")


@pytest.mark.parametrize("name", ["thesis.tex", "bundle.json"])
def test_someone_elses_folder_or_file_is_refused_before_the_work(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match="choose"), stage_bundle(destination):
            pytest.fail("the work started")
    assert contents(tmp_path) == {Path(name): b"{}"}


def test_ctrl_c_leaves_the_earlier_bundle_and_nothing_else(folder):
    before = contents(folder.parent)
    # A job in the background starts with the signal ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_bundle(folder, edit=lambda *_: signal.raise_signal(signal.SIGINT))
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert contents(folder.parent) == before


def test_a_full_disk_leaves_the_earlier_bundle(folder):
    before, limits = contents(folder.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(OSError, match="too large"):
            full = (1000, limits[1])
            write_bundle(folder, edit=lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, full))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder.parent) == before


def test_a_kill_leaves_the_earlier_bundle_and_the_next_build_clears_up(folder):
    before = contents(folder)
    script = (
        "import signal, sys\nfrom hvexport.build.staging import stage_bundle\n"
        "with stage_bundle(sys.argv[1]) as staging:\n"
        "    staging.path('model.onnx').write_bytes(b'half')\n"
        "    signal.raise_signal(signal.SIGKILL)"
    )
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    assert contents(folder) == before
    write_bundle(folder)
    assert names(folder.parent) == ["bundle"]


def test_builds_at_once_take_turns(tmp_path):
    together = threading.Barrier(3)

    def build(gain):
        together.wait()
        return write_bundle(tmp_path / "bundle", gain=gain)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(build, [1.01, 1.02, 1.03]))
    Bundle(tmp_path / "bundle").check_files()
    assert names(tmp_path) == ["bundle"]


def test_the_calibration_table_is_kept_and_scratch_files_are_not(tmp_path):
    def add_files(_, staging):
        for name in ("calibration.json", "scratch/trial.onnx"):
            staging.path(name).write_text("{}")

    assert Bundle(write_bundle(tmp_path, edit=add_files)).path("calibration.json")
    assert not (tmp_path / "scratch").exists()


def test_a_selection_for_an_earlier_build_is_not_saved(folder):
    earlier = Bundle(folder)
    write_bundle(folder, gain=1.01)
    with pytest.raises(InputError, match="rebuilt"), earlier.editing():
        pass
    Bundle(folder).check_files()


def test_what_did_not_run_never_reads_as_a_pass():
    def of(*files, target="tensorrt", checked="simulated"):
        return result_text(candidate("int8", target, "int8", *files, checked=checked))

    assert of("a.onnx", "a.engine") == "built, not run; accuracy simulated"
    assert of("a.onnx") == "ONNX written, not built; accuracy simulated"
    assert of("a.xml", target="openvino", checked="unchecked") == "accuracy unchecked"
    assert candidate("a", "openvino", "int8", int8_share=0.49).shown_precision == "mixed"


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("attributes", [True, False])
def test_a_clone_with_windows_line_endings_opens(tmp_path, attributes):
    origin = tmp_path / "origin"
    write_bundle(origin / "bundle")
    if not attributes:
        (origin / "bundle/.gitattributes").unlink()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "-f", "."], [*identity, "commit", "-m", "Add the bundle"]):
        subprocess.run(["git", *command], cwd=origin, check=True, capture_output=True)
    clone = ["git", "-c", "core.autocrlf=true", "clone", origin, tmp_path / "clone"]
    subprocess.run(clone, check=True, capture_output=True)
    bundle = Bundle(tmp_path / "clone/bundle")
    assert (b"\r\n" in bundle.path("openvino/fp32.xml").read_bytes()) != attributes
    assert hvexport.verify(bundle.folder).passed
