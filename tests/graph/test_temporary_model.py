import errno
import resource

import pytest
from graphs import graph, inputs, run

from hvexport.graph.files import file_bytes
from hvexport.graph.temporary_model import TemporaryModel
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error

LINEAR = "(float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize("target", ["onnxruntime", "openvino"])
def test_a_draft_runs_loads_unchanged_and_leaves_nothing(tmp_path, target):
    (scratch := tmp_path / "写真 é").mkdir()
    model = graph(LINEAR, w=(64, 64))
    draft, feeds = TemporaryModel(model, scratch), inputs(model)
    got = open_session(target, draft.path).run(feeds)["y"]
    assert relative_error(got, run(model, feeds)["y"]) < 1e-6
    assert file_bytes(draft.load()) == file_bytes(model)
    del draft
    assert not list(scratch.iterdir())


def test_the_digest_covers_the_weights(tmp_path):
    ones, twos = ([[value] * 64] * 64 for value in (1.0, 2.0))
    first, same, other = (TemporaryModel(graph(LINEAR, w=w), tmp_path) for w in (ones, ones, twos))
    assert first.digest == same.digest != other.digest


def test_a_full_disk_is_named(tmp_path):
    model, limits = graph(LINEAR, w=(64, 64)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            TemporaryModel(model, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno in (errno.ENOSPC, errno.EFBIG) and caught.value.strerror
    assert caught.value.filename == str(tmp_path)
