"""A small real bundle, and the checks that each kind of device must pass with it."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import hybrids
import numpy as np
import pytest
import torch

import hvexport
from hvexport.runtime.backends.native.files import ARCHITECTURES
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.tasks.output_error import relative_error

RUNTIMES = ("onnxruntime", "openvino")
UNTUNED = {f"{target}/{precision}": {} for target in RUNTIMES for precision in ("fp32", "int8")}
UNTUNED |= {f"openvino/{name}": {} for name in ("fp16", "int8-conv", "int8-matmul")}
APPLICATION = Path(__file__).with_name("application.py")


@pytest.fixture(scope="module")
def built(colour_images, tmp_path_factory, brief_benchmarks):
    folder = tmp_path_factory.mktemp("devices") / "bundle"
    options = {"targets": [*RUNTIMES, "native"], "cpu": ARCHITECTURES, "tuning": UNTUNED}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", "none")  # an OpenVINO extension would not load on these devices
        hvexport.build(hybrids.trained(), folder, plugins=True, **options, **colour_images)
    return folder


@dataclass
class Device:
    """Another Python, which has no hvexport but the one in the bundle."""

    python: Path
    bundle: Path
    images: list[Path]
    environment: dict[str, str]

    def run(self, *arguments):
        environment = {**os.environ, **self.environment}
        done = subprocess.run(
            [self.python, *arguments], capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def check_every_candidate(self):
        """Compares each one's scores for the images with PyTorch's. Returns what each reported."""
        manifest = Bundle(self.bundle).manifest
        x = np.stack([manifest.preprocessing(image) for image in self.images])
        expected = hybrids.trained()(torch.from_numpy(x)).detach().numpy()
        found = self.run(APPLICATION, self.bundle, *self.images)
        for candidate in manifest.kept:
            error = relative_error(np.float32(found[candidate.key]["scores"]), expected)
            assert error < manifest.budget.max_error(candidate.precision), candidate.key
        return found

    def check_bench(self):
        result = self.run(self.bundle / "bench.pyz", "--seconds=0", "--select", "--json")
        candidates = [item for item in result["measurements"] if not item["baseline"]]
        assert not result["skipped"] and not [item for item in candidates if item["failures"]]
        selected = Bundle(self.bundle).manifest.selected
        assert [selected[target].by for target in (*RUNTIMES, "native")] == ["bench"] * 3
        return result


@pytest.fixture
def device(request, colour_images, tmp_path):
    """Takes the Python. The bundle is built only then, so that a skipped test costs nothing."""

    def with_python(python, **environment):
        bundle = shutil.copytree(request.getfixturevalue("built"), tmp_path / "bundle")
        images = sorted(colour_images["val"].glob("*/0.png"))
        return Device(python, bundle, images, environment)

    return with_python
