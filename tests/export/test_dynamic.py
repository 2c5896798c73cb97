"""An axis is declared dynamic only if the file is right along it."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import After, assert_exact, assert_matches, exported, op_types
from torch import nn

from hvexport import InputError


def declared(content):
    graph = onnx.load_from_string(content).graph
    return [
        [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]


def test_a_dynamic_batch_needs_no_shape_arithmetic():
    content = assert_exact(lambda x: x.view(x.shape[0], -1, 4).softmax(1), (4, 4), batch="dynamic")
    assert declared(content) == [["batch", 3, 4, 4], ["batch", 16, 4]]
    assert "Shape" not in op_types(content)


def test_a_batch_frozen_by_int_is_freed():
    def tail(x):
        tokens = x.reshape(-1, 4, 4).softmax(1)
        batch = int(tokens.shape[0] / 4)
        first = torch.ones(1, 1, 4).expand(batch, -1, -1)
        return torch.cat([first, tokens.view(batch, -1, 4), torch.zeros(batch, 2, 4)], 1)

    assert declared(assert_exact(tail, (4, 4), batch="dynamic"))[1] == ["batch", 19, 4]


def test_a_branch_on_a_large_batch_is_refused():
    def tail(x):
        if x.shape[0] > 16:
            return x * 2
        return x + 1

    with pytest.raises(InputError, match=r"batch cannot be dynamic: tail \(test_dynamic"):
        exported(After(tail), 4, batch="dynamic")


def test_a_loop_over_the_batch_is_refused():
    module = After(lambda x: torch.stack([sample.tanh() for sample in x]))
    with pytest.raises(InputError, match="batch size cannot be dynamic"):
        exported(module, 4, batch="dynamic")


@pytest.mark.parametrize("batch", [1, "dynamic"])
@pytest.mark.parametrize("axis", [-1, 1])  # with 1, PyTorch itself fails at batch 1
def test_squeeze_keeps_the_batch_axis(batch, axis):
    def tail(x):
        return F.adaptive_avg_pool2d(x, 1).squeeze().softmax(axis)

    content = assert_exact(tail, (4, 4), batch=batch)
    assert declared(content)[1] == [{"dynamic": "batch"}.get(batch, 1), 4]


def padded_windows(x):
    batch, channels, height, width = x.shape
    if height % 4 or width % 4:
        x = F.pad(x, (0, -width % 4, 0, -height % 4))
    rows, columns = x.shape[2] // 4, x.shape[3] // 4
    x = x.view(batch, channels, rows, 4, columns, 4).softmax(3).softmax(5)
    return x.reshape(batch, channels, rows * 4, columns * 4)[:, :, :height, :width]


def pyramid(x):
    average, peak = F.adaptive_avg_pool2d(x, (3, 5)), F.adaptive_max_pool2d(x, (3, 5))
    small = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True) + F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
    smooth = F.interpolate(average + peak, x.shape[2:], mode="bilinear")
    return smooth + F.interpolate(small, x.shape[2:]) + F.avg_pool2d(x, x.shape[2:])


def rescaled(x):
    x = F.interpolate(F.group_norm(x, 1), scale_factor=1.5, mode="bilinear")
    return F.interpolate(x.roll(3, 2), scale_factor=0.7, mode="nearest-exact")


@pytest.mark.parametrize("tail", [padded_windows, pyramid, rescaled])
def test_dynamic_height_and_width(tail):
    module = After(tail)
    content = exported(module, 16, batch="dynamic", dynamic_size=True)
    assert declared(content)[0] == ["batch", 3, "height", "width"]
    assert_matches(content, module, (1, 3, 16, 16), (3, 3, 23, 9), (2, 3, 46, 14))


def test_a_size_that_python_fixes_is_refused():
    def tail(x):
        return x / int(x.shape[2])

    with pytest.raises(InputError, match=r"height cannot be dynamic: tail \(test_dynamic"):
        exported(After(tail), 8, dynamic_size=True)


def test_a_branch_on_the_size_is_refused():
    module = After(lambda x: x.tanh() if x.shape[3] > 20 else x.sin())
    with pytest.raises(InputError, match=r"width cannot be dynamic.*test_dynamic"):
        exported(module, 16, dynamic_size=True)


def test_a_model_of_one_size_is_refused():
    module = After(nn.Sequential(nn.Flatten(), nn.Linear(256, 2)))
    with pytest.raises(InputError, match=r"takes no other.*module tail\.1"):
        exported(module, 8, dynamic_size=True)


def test_grids_and_tensors_made_from_the_size_stay_dynamic():
    def tail(x):
        height, width = x.shape[2:]
        sizes = torch.as_tensor([(height, width)], dtype=torch.long)
        rows = torch.linspace(0.5, height - 0.5, height)[:, None] / sizes[0, 0]
        return x + rows + torch.linspace(-1, 1, width) * sizes[0, 1]

    module = After(tail)
    content = exported(module, (8, 8), dynamic_size=True)
    assert_matches(content, module, (1, 3, 11, 6), (1, 3, 2, 19))
