"""A bundle on the oldest software that docs/devices.md names. Each test installs its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
from tiny_bundles import graph, write_bundle

pytestmark = pytest.mark.slow

OLDEST = ("numpy==1.21.6", "pillow==9.0.0", "onnxruntime==1.17.0", "openvino==2024.0.0")
OLDER = ("numpy<2", "pillow==9.0.0", "onnxruntime==1.18.0", "openvino==2024.6.0")
NEWEST = ("numpy", "pillow", "onnxruntime", "openvino")

NORM_WITHOUT_BIAS = graph(
    "(float[2,4] x) => (float[2,4] y) "
    "{ n = LayerNormalization(x, w) \n a = Relu(n) \n y = Add(a, n) }",
    w=np.ones(4, np.float32),
)
OPEN_AND_DRAW = """
import pathlib, sys, numpy as np
sys.path[0] = sys.argv[1]
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.drawing import with_boxes

open_session("onnxruntime", pathlib.Path(sys.argv[2]))
black = np.zeros((64, 64, 3), np.uint8)
print(int(np.max(with_boxes(black, np.float32([[1, 1, 50, 50]]), [0], ["\\u732b 0.9"]))))
"""


def find_python(version):
    """From HVEXPORT_TEST_PYTHON310 and the like, or else from the PATH or pyenv."""
    variable = f"HVEXPORT_TEST_PYTHON{version.replace('.', '')}"
    name = os.environ.get(variable, f"python{version}")
    command = [name, "-c", "import sys; print(sys.executable)"]
    try:
        environment = {**os.environ, "PYENV_VERSION": version}
        return subprocess.check_output(command, text=True, env=environment).strip()
    except OSError, subprocess.CalledProcessError:
        pytest.skip(f"set {variable} to a Python {version}")


@pytest.mark.parametrize("version", ["3.8", "3.9"])
def test_an_older_python_is_told_what_is_needed(tmp_path, version):
    python, pyz = find_python(version), write_bundle(tmp_path) / "bench.pyz"
    done = subprocess.run([python, pyz], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.startswith("error: hvexport needs Python 3.10")
    application = [python, "-c", "import sys; sys.path[0] = sys.argv[1]; import hvexport", pyz]
    done = subprocess.run(application, capture_output=True, text=True)
    assert "ImportError: hvexport needs Python 3.10" in done.stderr


@pytest.mark.parametrize("packages", [OLDEST, OLDER, NEWEST], ids=lambda p: p[2])
def test_python_3_10(device, tmp_path, packages):
    subprocess.run([find_python("3.10"), "-m", "venv", "--without-pip", tmp_path], check=True)
    python = tmp_path / "bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile"]
    subprocess.run([*install, *packages], check=True)
    old = device(python)
    old.check_every_candidate()
    old.check_bench()
    (tmp_path / "norm.onnx").write_bytes(NORM_WITHOUT_BIAS)
    assert old.run("-c", OPEN_AND_DRAW, old.bundle / "bench.pyz", tmp_path / "norm.onnx") == 255
