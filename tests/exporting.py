"""Exports small modules, and compares the file with PyTorch independently of the export's check."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from hvexport import export_onnx
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error

CPU = ("onnxruntime", "openvino")


class After(nn.Module):
    """A convolution, and then `tail`."""

    def __init__(self, tail, channels=4):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.tail = nn.Conv2d(3, channels, 1), tail

    def forward(self, x):
        return self.tail(self.conv(x))


def exported(module, size, **options):
    """The file's bytes. No rewrite may have been at fault."""
    with tempfile.TemporaryDirectory() as folder:
        result = export_onnx(module, Path(folder, "model.onnx"), size=size, **options)
        assert not result.graph.skipped
        return result.path.read_bytes()


def op_types(content):
    return [node.op_type for node in onnx.load_from_string(content).graph.node]


def assert_matches(content, module, *shapes):
    """At batch 1 the reference is half of a batch of 2, which `squeeze()` leaves alone."""
    sessions = [open_session(target, content, threads=1) for target in CPU]
    for batch, *rest in shapes:
        x = np.random.default_rng(batch).standard_normal((max(batch, 2), *rest), np.float32)
        with torch.no_grad():
            expected = module.eval()(torch.tensor(x)).numpy()
        expected = expected[: len(expected) // 2] if batch == 1 else expected
        for target, session in zip(CPU, sessions, strict=True):
            (got,) = session.infer([x[:batch]])
            assert relative_error(got, expected) < 1e-5, (target, batch, rest)


def assert_exact(tail, size, **options):
    module = After(tail)
    content = exported(module, size, **options)
    batches = (1, 2, 5) if options.get("batch") == "dynamic" else (1,)
    assert_matches(content, module, *((batch, 3, *size) for batch in batches))
    return content
