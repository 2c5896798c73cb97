"""Faults that verification must see, near ties that it must not, and checks that say nothing."""

import importlib.util
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exporting import CPU, After, assert_matches, exported, op_types
from PIL import Image
from torch import nn
from torch.utils._pytree import tree_leaves

import hvexport
from hvexport import CheckFailed, HvexportError, InputError, export_onnx
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.runtime.tasks.preprocessing import Preprocessing


class Exports(nn.Module):
    """Computes `right` in PyTorch, and `wrong` in the trace."""

    def __init__(self, right, wrong):
        super().__init__()
        self.right, self.wrong = right, wrong

    def forward(self, *inputs):
        return (self.wrong if torch.compiler.is_exporting() else self.right)(*inputs)


def wrong_where(condition):
    return Exports(lambda x, *_: x + 1, lambda x, *rest: x + torch.where(condition(x, *rest), 2, 1))


@pytest.mark.parametrize(
    ("condition", "inputs"),
    [
        (lambda x: x == 0, []),
        (lambda x: (x == x.roll(1, 3)) & (x != 0), []),
        (lambda x, mask: mask.all(), ["1x16x16:bool"]),
        (lambda x, mask: ~mask.any(), ["1x16x16:bool"]),
        (lambda x, mask: (mask[..., 8:] == 1).all(), ["1x1x16x16"]),
    ],
)
def test_a_fault_that_noise_never_meets(condition, inputs):
    with pytest.raises(CheckFailed, match="with flat regions"):
        exported(wrong_where(condition), None, inputs=["1x3x16x16", *inputs], batch="dynamic")


def test_a_fault_in_a_small_channel_or_behind_an_offset():
    def rows(x, gain):
        return torch.cat([600 * x, gain * (x - 6).sigmoid()], 1).flatten(2).transpose(1, 2)

    for right, wrong in [
        (lambda x: rows(x, 1), lambda x: rows(x, 0)),
        (lambda x: 1000 + x.mean((1, 2, 3)), lambda x: 1000 + 0.95 * x.mean((1, 2, 3))),
    ]:
        with pytest.raises(CheckFailed, match="stage capture"):
            exported(Exports(right, wrong), 8)


def test_a_fault_in_a_few_large_integers():
    module = Exports(lambda x: 10**6 + x.argmax(1), lambda x: 10**6 + x[:, :2].argmax(1))
    with pytest.raises(CheckFailed, match=r"differs in .*% of its values"):
        exported(module, 8, batch="dynamic")


@pytest.mark.parametrize(
    "decide",
    [
        lambda x: x.argmax(1),
        lambda x: x.flatten(1).topk(9)[1],
        lambda x: (x[:, 0] > x[:, 1]).float(),
    ],
)
def test_a_near_tie_is_no_fault(decide):
    def tied(x, nudge):
        """Each pixel of the first row is a tie, which the trace breaks the other way."""
        first = torch.arange(x.shape[2])[:, None] == 0
        pair = torch.stack([x[:, 0], torch.where(first, x[:, 1] - x[:, 1] + x[:, 0], x[:, 1])], 1)
        wobble = (x.abs().sum(1) * 1e6).sin()[:, None] * torch.tensor([0, nudge])[:, None, None]
        return decide(pair + 1e-6 * wobble)

    assert exported(Exports(lambda x: tied(x, 1.0), lambda x: tied(x, -1.0)), 16, batch="dynamic")


def test_randomness_is_no_near_tie():
    with pytest.raises(CheckFailed, match="stage capture"):
        exported(After(lambda x: F.dropout(x, 0.1).argmax(1)), 8)


class FindsMagenta(nn.Module):
    def forward(self, x):
        pixels = x[0].flatten(1).T
        magenta = torch.tensor([2.2489, -2.0357, 2.64])
        return pixels[(pixels - magenta).abs().amax(1) < 1e-3]


def test_an_empty_output_needs_images(tmp_path):
    for number in range(12):
        Image.new("RGB", (9, 9), "magenta" if number == 9 else "olive").save(
            tmp_path / f"{number}.png"
        )
    for val in (None, tmp_path / "0.png"):
        with pytest.raises(InputError, match=r"empty for every input.*finds something"):
            exported(FindsMagenta(), 8, val=val)
    assert exported(FindsMagenta(), 8, val=tmp_path)


def test_outputs_that_never_vary_verify_nothing(tmp_path):
    module = After(lambda x: (x * (x > 99), (x > 99).sum()))
    with pytest.raises(InputError, match="holds a single value"):
        exported(module, 8)
    assert "says little" in str(export_onnx(module, tmp_path / "m.onnx", size=8, untrained=True))


def test_every_given_image_is_verified(tmp_path):
    for number in range(12):
        Image.new("RGB", (9, 9), "magenta" if number == 9 else "olive").save(
            tmp_path / f"{number}.png"
        )
    module = wrong_where(lambda x: (x[:, 0] - x[:, 1]).mean() > 4)
    assert exported(module, 8)
    with pytest.raises(CheckFailed, match="of the given images"):
        exported(module, 8, val=tmp_path)


@pytest.mark.parametrize("limit", [40, 300])
def test_a_branch_on_a_much_larger_size_is_refused(limit):
    module = After(lambda x: x.tanh() if x.shape[2] * x.shape[3] > 16 * limit * 8 else x.sin())
    with pytest.raises(InputError, match="cannot be dynamic"):
        exported(module, 16, dynamic_size=True)


def test_a_branch_too_far_to_try_is_named(tmp_path):
    module = After(lambda x: x.tanh() if x.shape[0] > 512 else x.sin())
    result = export_onnx(module, tmp_path / "m.onnx", size=4, batch="dynamic")
    assert "takes another branch at batch 513" in str(result)


def test_a_backbone_whose_last_map_is_one_window_grows(tmp_path, caplog, monkeypatch):
    from hvexport.capture import program
    from hvexport.zoo.mixformer import MixFormer

    monkeypatch.setattr(program, "_PROGRESS_SECONDS", 0.5, raising=False)
    module = MixFormer(16, (0, 0, 1, 1), (1, 1, 2, 2), 4).eval()
    with caplog.at_level("INFO", "hvexport"):
        result = export_onnx(module, tmp_path / "m.onnx", dynamic_size=True)
    assert {"1x3x448x448", "1x3x672x672", "1x3x224x672"} <= set(result.graph.verified_at)
    assert "tracing module layers" in caplog.text
    assert_matches(result.path.read_bytes(), module, (1, 3, 256, 256), (1, 3, 448, 608))


KILLED = """
import os, sys, hvexport, torch
from hvexport.runtime.backends import registry

registry.find_backend = lambda target: os.kill(os.getpid(), 9)
hvexport.export_onnx(torch.nn.Conv2d(3, 4, 1), sys.argv[1], size=4)
"""


def test_what_a_killed_export_left_is_removed_by_the_next(tmp_path):
    done = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "first.onnx"])
    assert done.returncode == -signal.SIGKILL and list(tmp_path.iterdir())
    export_onnx(nn.Conv2d(3, 4, 1), tmp_path / "second.onnx", size=4)
    assert [path.name for path in tmp_path.iterdir()] == ["second.onnx"]


def test_the_field_cases_on_real_images(data_folder, tmp_path):
    spec = importlib.util.spec_from_file_location("cases", data_folder / "cases/field_cases.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    images = sorted((data_folder / "data/coco/val").iterdir())[:3]
    for name, case in cases.CASES.items():
        module, call = getattr(cases, name)(), case["call"] or (lambda x: ((x,), {}))
        args, kwargs = call(torch.zeros(1, 3, *case["size"]))
        options = {key: case[key] for key in ("batch", "dynamic_size") if key in case}
        options |= {"example_args": args, "example_kwargs": kwargs}
        if case.get("refused"):
            with pytest.raises(HvexportError):
                hvexport.export_onnx(module, tmp_path / "m.onnx", **options)
            continue
        file = hvexport.export_onnx(module, tmp_path / "m.onnx", **options).path
        assert not case.get("tensorrt") or build_engine(file)
        sessions = [open_session(target, file, threads=1) for target in CPU]
        for factor, path in enumerate(images, 1):
            size = np.multiply(case["size"], factor if case.get("dynamic_size") else 1).tolist()
            for mode in ("center", "border"):
                image = Preprocessing(tuple(size), crop=1, crop_mode=mode)(path)
                args, kwargs = call(torch.tensor(image[None]))
                expected = module(*args, **kwargs).detach().numpy()
                for session in sessions:
                    (got,) = session.infer([x.numpy() for x in tree_leaves((args, kwargs))])
                    assert relative_error(got, expected) < case.get("tolerance", 1e-4), name


@pytest.mark.parametrize(
    ("groups", "options"), [(1, {"batch": "dynamic"}), (2, {}), (1, {"dynamic_size": True})]
)
def test_a_norm_over_a_large_flat_map_is_summed_in_stages(tmp_path, groups, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(groups, 8)).eval()
    size = 128 if "dynamic_size" in options else 384
    result = hvexport.export_onnx(model, tmp_path / "m.onnx", size=size, **options)
    assert {step.name: step.count for step in result.graph.rewrites}.get("long-norms") == 1
    assert max(result.graph.errors.values()) < 1e-4 / 3


@pytest.mark.parametrize(("bias", "sigmoids_left"), [(0, 2), (-5, 1), (-14, 1)])
def test_only_very_small_scores_get_the_slower_sigmoid(bias, sigmoids_left):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Sigmoid(), nn.Conv2d(8, 2, 3), nn.Sigmoid())
    nn.init.constant_(model[2].bias, bias)
    content = exported(model, 16)
    assert op_types(content).count("Sigmoid") == sigmoids_left
    assert_matches(content, model, (1, 3, 16, 16))


def test_queries_that_tie_in_a_top_k_may_come_in_any_order(tmp_path):
    class ChoosesQueries(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches = nn.Conv2d(3, 7, 4, 4)
            self.register_buffer("valid", (torch.arange(64) % 8 == 0).float())

        def forward(self, x):
            rows = self.patches(x).flatten(2).transpose(1, 2)
            order = (rows[..., 0] * self.valid).topk(64).indices
            rows = rows.gather(1, order[..., None].expand(-1, -1, 7))
            return {"logits": rows[..., :3], "pred_boxes": rows[..., 3:].sigmoid()}

    module = ChoosesQueries().eval()
    result = export_onnx(module, tmp_path / "model.onnx", size=32)
    x = torch.randn(1, 3, 32, 32)
    got = open_session("onnxruntime", result.path).infer([x.numpy()])[0]
    expected = module(x)["logits"].detach().numpy()
    assert not np.allclose(got, expected, atol=1e-5)
    assert np.allclose(np.sort(got, 1), np.sort(expected, 1), atol=1e-5)
