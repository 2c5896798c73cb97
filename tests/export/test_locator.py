"""A failure names its stage, its module and its line, and writes nothing."""

import inspect
import json

import onnx_ir as ir
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from hvexport import CheckFailed, InputError, export_onnx
from hvexport.cli import app
from hvexport.export import portable
from hvexport.export.locate import first_divergence
from hvexport.graph.edit import module_of, nodes
from hvexport.options.model import ModelOptions
from hvexport.rewrites.pipeline import Rewrite
from hvexport.sources.source import open_source


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(3, 3, 3, padding=1), middle

    def forward(self, x):
        return x + self.middle(self.conv(x)).tanh()


def network(faulty=torch.sin):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.blocks = nn.Sequential(Block(torch.sin), Block(faulty), Block(torch.sin))
    return model


def line(function, offset):
    return f"test_locator.py:{inspect.getsourcelines(function)[1] + offset}"


def damage(model):
    (node,) = (n for n in nodes(model.graph, "Tanh") if module_of(n) == "blocks.1")
    node.op_type = "Sigmoid"
    return 1


def plant(monkeypatch, step):
    stock = portable.pipeline
    monkeypatch.setattr(
        portable, "pipeline", lambda skip=(): [step] * (step.name not in skip) + stock(skip)
    )


def test_a_block_that_traces_otherwise_than_it_runs(tmp_path):
    def two_faced(x):
        x = x.sin()
        return x * (2 if torch.compiler.is_exporting() else 3)

    with pytest.raises(CheckFailed, match="stage capture") as caught:
        export_onnx(network(two_faced), tmp_path / "m.onnx", size=8)
    assert f"module blocks.1 ({line(two_faced, 2)})" in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_an_operator_that_onnx_lacks(tmp_path):
    def exotic(x):
        return torch.lgamma(x.abs() + 1)

    with pytest.raises(InputError, match=r"stage capture.*lgamma") as caught:
        export_onnx(network(exotic), tmp_path / "m.onnx", size=8)
    assert f"module blocks.1 ({line(exotic, 1)})" in str(caught.value)


def test_a_branch_on_the_data(tmp_path):
    def branching(x):
        return x if x.mean() > 0 else -x

    with pytest.raises(InputError, match="Python reads a tensor's value") as caught:
        export_onnx(network(branching), tmp_path / "m.onnx", size=8)
    assert f"module blocks.1 ({line(branching, 1)})" in str(caught.value)


def test_a_faulty_speed_rewrite_is_left_out(tmp_path, monkeypatch):
    plant(monkeypatch, Rewrite("planted", "faults", damage))
    result = export_onnx(network(), tmp_path / "m.onnx", size=8)
    assert f"module blocks.1 ({line(Block.forward, 1)})" in result.graph.skipped["planted"]
    assert "planted" in str(result)
    assert max(result.graph.errors.values()) < 1e-5


def test_a_speed_rewrite_that_raises_is_left_out(tmp_path, monkeypatch):
    plant(monkeypatch, Rewrite("planted", "faults", lambda model: 1 // 0))
    result = export_onnx(network(), tmp_path / "m.onnx", size=8)
    assert "ZeroDivisionError" in result.graph.skipped["planted"]


@pytest.mark.parametrize("earlier", [None, b"an earlier export"])
def test_a_damaged_graph_exits_with_1_and_writes_nothing(tmp_path, monkeypatch, earlier):
    plant(monkeypatch, Rewrite("planted", "faults", damage, optional=False))
    output = tmp_path / "m.onnx"
    if earlier:
        output.write_bytes(earlier)
    arguments = ["onnx", f"{__file__}:network", "--size", "8", "-o", str(output), "--json"]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1
    message = json.loads(result.stdout)["error"]
    assert "stage rewrite planted" in message
    assert "module blocks.1" in message
    assert [path.read_bytes() for path in tmp_path.iterdir()] == ([earlier] if earlier else [])


def test_a_later_stage_is_compared_with_the_portable_graph():
    with open_source(network(), ModelOptions(size=(8, 8))) as source:
        reference, feeds = portable.make_portable(source).model, source.sample(5)
    lowered: ir.Model = reference.clone()
    assert first_divergence(reference, lowered, feeds, 1e-4, "openvino") is None
    damage(lowered)
    assert first_divergence(reference, lowered, feeds, 1e-4, "openvino").module == "blocks.1"
