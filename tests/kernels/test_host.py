"""The library as an application sees it: its C interface, its files and its threads."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from compiling import linux_only, quantized
from graphs import graph, random

from hvexport.kernels.compiler import compile_model
from hvexport.kernels.emit.instruction_sets import INSTRUCTION_SETS
from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.native.files import this_architecture
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.session import SessionError
from hvexport.runtime.tasks.output_error import relative_error

pytestmark = linux_only
X = random("x", (1, 3, 40, 40))
TEXT = """(float[batch,3,40,40] x) => (float[batch,20,400] y) {
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)
    g = Gelu(c)
    d = Conv<pads=[1,1,1,1], group=20>(g, depthwise)
    e = Conv<pads=[1,1,1,1]>(d, dense)
    m = Reshape(e, shape)
    t = Transpose<perm=[0,2,1]>(m)
    n = LayerNormalization(t, gain)
    s = MatMul(n, m)
    p = Softmax(s)
    a = MatMul(p, n)
    y = Transpose<perm=[0,2,1]>(a)
}"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    weights = {"w": (20, 3, 3, 3), "depthwise": (20, 1, 3, 3), "dense": (20, 20, 3, 3)}
    small = {
        name: random(name, shape) / np.sqrt(np.prod(shape[1:])) for name, shape in weights.items()
    }
    model = quantized(graph(TEXT, **small, shape=[-1, 20, 400], gain=np.full(20, 0.2)))
    compiled = compile_model(model, INSTRUCTION_SETS, tmp_path_factory.mktemp("native") / "model")
    return [ModelFile(role, path) for path, role in compiled.items()]


@pytest.fixture(scope="module")
def folder(files):
    X.tofile(files[0].content.with_name("input"))
    return files[0].content.parent


@pytest.fixture(scope="module")
def expected(files):
    return open_session("native", files, threads=1).infer([X])[0]


def c_program(folder, architecture):
    """Links nothing but the library."""
    program, target = folder / f"example.{architecture}", architecture.replace("-", "_")
    if not program.exists():
        source = shutil.copy(Path(__file__).with_name("example.c"), folder)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{target}-linux-gnu.2.17"]
        library = [folder / f"model.{architecture}.so", f"-Wl,-rpath,{folder}"]
        subprocess.run([*compiler, "-O2", source, *library, "-o", program], check=True)
    return program


def run_c(folder, weights="model.weights", architecture=None, launcher=(), **environment):
    program = c_program(folder, architecture or this_architecture())
    command = [*launcher, program, weights, "input", "output"]
    (folder / "output").unlink(missing_ok=True)
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | environment
    )


def test_a_c_program_gives_pythons_outputs(folder, expected):
    assert run_c(folder).returncode == 0
    np.testing.assert_array_equal(np.fromfile(folder / "output", np.float32), expected.ravel())


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:-1], lambda b: b + b"0", lambda b: b"", lambda b: b[:-99] + b"\7" * 99],
    ids=["truncated", "longer", "empty", "foreign"],
)
def test_wrong_weights_are_an_error(folder, damage):
    (folder / "bad").write_bytes(damage((folder / "model.weights").read_bytes()))
    done = run_c(folder, "bad")
    assert (done.returncode, "is damaged" in done.stderr) == (4, True)


def test_missing_weights_and_an_unsupported_cpu_have_their_own_codes(folder):
    assert run_c(folder, "absent").returncode == 3
    assert run_c(folder, HVEXPORT_INSTRUCTION_SET="none").returncode == 2


@pytest.mark.parametrize("cpu", ["cortex-a72", "cortex-a76"])
def test_the_aarch64_library_runs_under_emulation(folder, expected, cpu):
    if not (root := os.environ.get("HVEXPORT_TEST_ARM_ROOT")):
        pytest.skip("set HVEXPORT_TEST_ARM_ROOT to an aarch64 root that holds usr/bin/qemu-aarch64")
    launcher = [f"{root}/usr/bin/qemu-aarch64", "-L", root, "-cpu", cpu]
    assert run_c(folder, architecture="aarch64", launcher=launcher).returncode == 0
    assert relative_error(np.fromfile(folder / "output", np.float32), expected.ravel()) < 1e-3
    forced = run_c(
        folder, "model.weights", "aarch64", launcher, HVEXPORT_INSTRUCTION_SET="neon_dot"
    )
    assert forced.returncode == (2 if cpu == "cortex-a72" else 0)


def test_many_threads_call_one_model_that_has_more_workers_than_cores(files):
    alone, shared = (open_session("native", files, threads=n) for n in (1, 4 * os.cpu_count() + 1))
    frames = [X * (1 + n / 50) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, (got,) in zip(frames, pool.map(lambda x: shared.infer([x]), frames), strict=True):
            np.testing.assert_array_equal(got, alone.infer([x])[0])


def test_a_dynamic_batch_runs_each_sample(files, expected):
    (got,) = open_session("native", files, threads=2).infer([np.concatenate([X * 0, X, X * 2])])
    np.testing.assert_array_equal(got[1:2], expected)
    assert got.shape[0] == 3 and not np.allclose(got[0], got[1])


@pytest.mark.parametrize("x", [X[..., :39], X.astype(float), X[0], X[:0]])
def test_an_input_of_another_shape_or_type_is_refused(files, x):
    with pytest.raises(SessionError):
        open_session("native", files, threads=1).infer([x])


WORKERS = """
import os, sys, threading, time, numpy as np
from pathlib import Path
from hvexport.runtime.backends.base import ModelFile
from hvexport.runtime.backends.registry import open_session

def states():
    return [path.read_text().split()[2] for path in Path("/proc/self/task").glob("*/stat")]

files = [ModelFile(role, Path(name)) for role, name in zip(sys.argv[1::2], sys.argv[2::2])]
x, before = np.ones((1, 3, 40, 40), "f"), len(states())
session = open_session("native", files, threads=3)
(expected,) = session.infer([x])
assert len(states()) == before + 2
while states().count("R") > 1:  # until only this thread runs
    time.sleep(0.01)
threading.Thread(target=lambda: [session.infer([x]) for _ in range(10**6)], daemon=True).start()
for _ in range(10):
    if not (child := os.fork()):
        same = np.array_equal(session.infer([x])[0], expected) and len(states()) == 3
        del session
        os._exit(not same)
    assert os.waitpid(child, 0)[1] == 0
"""


def test_workers_sleep_when_idle_and_survive_a_fork_during_a_run(files):
    arguments = [str(part) for file in files for part in file]
    command = [sys.executable, "-c", WORKERS, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
