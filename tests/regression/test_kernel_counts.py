import json

import pytest

from hvexport.build.recipe import Tolerances
from hvexport.regression.differences import kernel_changes
from hvexport.regression.recipe_check import check_recipe
from hvexport.runtime.bundle.manifest import KernelCounts

OLD = KernelCounts(100, 4, 5)
MODEL = """
from torch import nn

def make():
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
"""
RECIPE = """
version = 1
model = "net.py:make"
untrained = true
size = 4
targets = ["tensorrt"]
precisions = ["fp32"]
"""


@pytest.mark.parametrize(
    ("new", "growth", "fails"),
    [
        (OLD, 0, []),
        (KernelCounts(101, 4, 5), 0, [True]),
        (KernelCounts(101, 4, 5), 0.05, []),
        (KernelCounts(90, 3, 5), 0.5, [True]),
        (KernelCounts(90, 5, 5), 0, [False]),
        (None, 0, [False]),
    ],
)
def test_more_kernels_or_more_unfused_attentions_fail(new, growth, fails):
    changes = kernel_changes("tensorrt/fp16", OLD, new, Tolerances(node_growth=growth))
    assert [change.fails for change in changes] == fails


def test_a_baseline_gates_the_count_and_one_without_it_still_passes(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    (tmp_path / "net.py").write_text(MODEL)
    (recipe := tmp_path / "net.toml").write_text(RECIPE)
    assert check_recipe(recipe, update=True).passed
    baseline = json.loads((file := tmp_path / "net.baseline.json").read_text())
    candidate = baseline["candidates"]["tensorrt/fp32"]
    candidate["kernel_counts"]["kernels"] -= 1
    file.write_text(json.dumps(baseline))
    assert [failure.cause for failure in check_recipe(recipe).failures] == ["kernels"]
    del candidate["kernel_counts"]
    file.write_text(json.dumps(baseline))
    result = check_recipe(recipe)
    assert result.passed and "no count to compare with" in str(result)
