"""Ordinary code that one of PyTorch's exporters takes, and files that other tools wrote."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from exporting import CPU, After, assert_exact, assert_matches, exported, op_types
from onnxruntime import quantization
from torch import nn
from torchvision import ops
from torchvision.models import detection, resnet18

from hvexport import InputError, export_onnx
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.backends.tensorrt.engine import build_engine
from hvexport.runtime.tasks.output_error import relative_error


def assert_outputs(content, inputs, expected):
    for target in CPU:
        outputs = open_session(target, content, threads=1).infer([x.numpy() for x in inputs])
        for got, right in zip(outputs, expected, strict=True):
            assert relative_error(got, right.detach().numpy()) < 1e-4, target


def test_atan2_on_the_axes():
    class Angle(nn.Module):
        def forward(self, x):
            return torch.atan2(x[:, 0], x[:, 1])

    values = torch.tensor([-2, -0.0, 0.0, 3])
    x = torch.stack([*torch.meshgrid(values, values, indexing="ij"), torch.ones(4, 4)])[None]
    assert_outputs(exported(Angle(), 4), [x], [Angle()(x)])


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_attention_over_a_fully_masked_window_is_zero(additive, key_heads):
    class Attention(nn.Module):
        def forward(self, x, visible):
            mask = torch.where(visible, 0, -torch.inf) if additive else visible
            keys = x[:, :key_heads]
            return F.scaled_dot_product_attention(x, keys, keys, mask, enable_gqa=key_heads == 1)

    x, visible = torch.randn(2, 2, 6, 4), torch.rand(2, 1, 6, 6) > 0.3
    visible[1] = False
    content = exported(Attention(), None, example_args=(x, visible))
    assert_outputs(content, [x, visible], [Attention()(x, visible)])


def test_a_constant_attention_bias_gets_no_guard():
    def tail(x):
        return F.scaled_dot_product_attention(x, x, x, torch.arange(64.0).view(8, 8) / 64)

    assert not {"Where", "ReduceMax"} & set(op_types(assert_exact(tail, (8, 8), batch="dynamic")))


def guarded(x):
    if (x.abs() > 1e6).any():
        raise ValueError("the activations exploded")
    assert x.max().item() < 1e6 and not x.isnan().any()
    return F.adaptive_avg_pool2d(x, 3)


def stored_sizes(x):
    height, width = torch.tensor(x.shape[2:]) // 2
    return x[:, :, :height, :width].reshape(-1, 4, height * width)


def empty_slices(x):
    x = x.clone()
    x[:, :, -2:-0] = 5
    return torch.cat([x[:, 2:2], x], 1) + x[:, :0].sum()


def mixed_types(x):
    return torch.stack([x.argmax(1), x[:, 0], x[:, 1] > 0], 1)


@pytest.mark.parametrize("tail", [guarded, stored_sizes, empty_slices, mixed_types])
def test_ordinary_code(tail):
    assert_exact(tail, (8, 8))


def test_a_check_of_the_inputs_range(tmp_path):
    class Picky(nn.Conv2d):
        def forward(self, x):
            assert x.min() >= 0 and x.max() <= 1
            return super().forward(x)

    result = export_onnx(Picky(3, 4, 1), tmp_path / "m.onnx", size=8, mean=0, std=1)
    assert "leaves out the check on values" in str(result)


class CachesItsGrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.grids = [torch.empty(0)]

    def forward(self, x):
        if self.grids[0].shape != x.shape[2:]:
            self.grids[0] = torch.arange(x.shape[2])[:, None] + 0.1 * torch.arange(x.shape[3])
        return x + self.grids[0]


def test_a_cached_grid_follows_the_size():
    module = CachesItsGrid()
    content = exported(module, 8, dynamic_size=True)
    assert_matches(content, module, (1, 3, 8, 8), (1, 3, 24, 10), (1, 3, 8, 17))


def test_autocast_is_exported_in_fp32(tmp_path):
    class Mixed(nn.Conv2d):
        @torch.autocast("cpu", torch.bfloat16)
        def forward(self, x):
            return super().forward(x)

    module, x = Mixed(3, 4, 1), torch.randn(1, 3, 8, 8)
    result = export_onnx(module, tmp_path / "m.onnx", size=8)
    assert_outputs(result.path, [x], [F.conv2d(x, module.weight, module.bias)])
    assert "autocast" in str(result) and module(x).dtype == torch.bfloat16


def zero_rows(t):
    t[t[..., 0] > 0] = 0


def fill_rows(t):
    t[t[..., 0] > 0] = torch.arange(4.0)


def scale_values(t):
    t[t > 0] *= 2


def map_rows(t):
    chosen = t.sum(2) < 0
    t[chosen] = t[chosen].tanh() + 1


@pytest.mark.parametrize("write", [zero_rows, fill_rows, scale_values, map_rows])
def test_masked_assignment_needs_no_nonzero(write):
    def tail(x):
        tokens = x.flatten(2).transpose(1, 2).clone()
        write(tokens)
        return tokens

    content = assert_exact(tail, (4, 4), batch="dynamic")
    assert "NonZero" not in op_types(content) and build_engine(content)


class Suppresses(nn.Module):
    def forward(self, x):
        cells = x[0].flatten(1).T
        corners = torch.stack([torch.arange(len(cells)) * 0.5, cells[:, 1]], 1)
        boxes, found = torch.cat([corners, corners + 3], 1), cells[:, 0] > 0
        labels = (cells[:, 2] > 0).long()
        return boxes[found][ops.batched_nms(boxes[found], cells[found, 0], labels[found], 0.3)]


def test_batched_nms_and_its_file_as_a_source(tmp_path):
    first, x = export_onnx(Suppresses(), tmp_path / "m.onnx", size=8), torch.randn(1, 3, 8, 8)
    assert first.outputs["output"].startswith("float32") and not first.graph.skipped
    for content in (first.path, exported(first.path, None)):
        assert_outputs(content, [x], [Suppresses()(x)])


@pytest.mark.parametrize("kind", ["FCOS", "RetinaNet", "FasterRCNN", "MaskRCNN"])
def test_torchvisions_detectors(kind, monkeypatch):
    if kind == "RetinaNet":
        # Its untrained scores are nearly equal, so the limit is 4e-6 of a score. PyTorch's oneDNN
        # convolution is itself that far from a float64 run, and its own convolution is under 1e-6.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.manual_seed(0)
    backbone = detection.backbone_utils._resnet_fpn_extractor(
        resnet18(), 0, returned_layers=[1, 2, 3, 4]
    )
    options = {"box_detections_per_img": 5, "rpn_post_nms_top_n_test": 20}
    if "RCNN" not in kind:
        options = {"score_thresh": 0, "detections_per_img": 5, "topk_candidates": 20}
    module = getattr(detection, kind)(backbone, 3, min_size=64, max_size=96, **options).eval()
    content = exported(module, None, example_args=([torch.rand(3, 64, 96)],), mean=0, std=1)
    image = torch.rand(3, 64, 96)
    assert_outputs(content, [image], module([image])[0].values())


def test_nested_and_unbatched_arguments(tmp_path):
    class Nested(nn.Module):
        def forward(self, batch, gain, *, regions):
            return ops.roi_align(batch["image"] * batch["masks"][0] * gain, regions, 2, 1.0, 2)

    batch = {"image": torch.randn(2, 3, 8, 8), "masks": [torch.rand(2, 1, 8, 8).round()]}
    regions = torch.tensor([[0, 1.5, 1, 6, 7], [0, 0, 2.5, 4, 5], [0, 2, 2, 7.5, 3]])
    examples = {"example_args": (batch, 0.5), "example_kwargs": {"regions": regions}}
    result = export_onnx(Nested(), tmp_path / "m.onnx", batch="dynamic", **examples)
    assert result.inputs == {
        "batch_image": "float32 [batch,3,8,8]",
        "batch_masks_0": "float32 [batch,1,8,8]",
        "regions": "float32 [3,5]",
    }
    inputs = [batch["image"], batch["masks"][0], regions + torch.tensor([1, 0, 0, 0, 0.5])]
    assert_outputs(result.path, inputs, [Nested()(batch, 0.5, regions=inputs[2])])


def test_a_keyword_only_image_needs_no_example():
    class Keyword(nn.Module):
        def forward(self, *, image):
            return image.sin()

    x = torch.randn(1, 3, 4, 4)
    assert_outputs(exported(Keyword(), 4), [x], [x.sin()])


def test_a_scripted_module():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    scripted = torch.jit._script.script(module)  # torch 2.16 has no public name for it
    assert_matches(exported(scripted, 8, batch="dynamic"), module, (3, 3, 8, 8))


def test_a_message_names_the_users_line():
    def tail(x):
        return ops.masks_to_boxes(x[0] > 0).lgamma() + ops.box_convert(x, "xyxy", "wrong")

    with pytest.raises(InputError, match=r"test_ordinary_models\.py:\d+"):
        exported(After(tail), 8)

    def unsupported(x):
        return ops.ps_roi_pool(x, torch.tensor([[0.0, 0, 0, 4, 4]]), 2)

    with pytest.raises(InputError, match=r"\(test_ordinary_models\.py:\d+\)"):
        exported(After(unsupported), 8)


@pytest.fixture
def stock_file(tmp_path):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.GELU(), nn.Conv2d(16, 16, 3), nn.AvgPool2d(3)]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 500)).eval()

    def write(dtype=torch.float32):
        example = (torch.ones(1, 3, 16, 16, dtype=dtype),)
        with pytest.warns(DeprecationWarning):
            torch.onnx.export(
                module.to(dtype), example, tmp_path / "stock.onnx", dynamo=False, input_names=["x"]
            )
        return module, tmp_path / "stock.onnx"

    return write


def test_a_file_with_unsorted_nodes(stock_file):
    module, file = stock_file()
    model = onnx.load(file)
    model.graph.node.reverse()
    onnx.save(model, file)
    assert_matches(exported(file, None), module, (1, 3, 16, 16))


def test_an_fp16_file(stock_file):
    file, x = stock_file(torch.float16)[1], torch.randn(1, 3, 16, 16).half()
    (expected,) = open_session(CPU[0], file).infer([x.numpy()])
    (got,) = open_session(CPU[1], exported(file, None)).infer([x.numpy()])
    assert got.dtype == np.float16 and relative_error(got, expected) < 1e-3


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantized_file_is_exact_or_refused_for_what_it_is(stock_file, tmp_path, form):
    samples = iter([{"x": x} for x in np.random.RandomState(0).randn(4, 1, 3, 16, 16).astype("f")])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    file, x = tmp_path / "int8.onnx", torch.randn(1, 3, 16, 16)
    options = {"activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(
        stock_file()[1], file, Reader(), quantization.QuantFormat[form], **options
    )
    try:
        content = exported(file, None)
    except InputError as refusal:
        assert "is quantized already" in str(refusal)
    else:
        (got,), (expected,) = (open_session(CPU[0], m).infer([x.numpy()]) for m in (content, file))
        assert form == "QDQ" and relative_error(got, expected) < 0.02


def test_masks_pasted_in_a_loop_of_any_length():
    class Pastes(nn.Module):
        def forward(self, x):
            found = x[0, 0, :, 0] > 0
            rows = x[0, 1][found]
            boxes = torch.tensor([1.5, 2.5, 9.5, 11.5]) + rows[:, :4].sign()
            masks = rows[:, None, :, None] * x[0, 2][found][:, None, None, :]
            return detection.roi_heads.paste_masks_in_image(masks, boxes, (x.shape[2], x.shape[3]))

    content = exported(Pastes(), 16)
    (loop,) = (node for node in onnx.load_from_string(content).graph.node if node.op_type == "Loop")
    assert [node.op_type for node in loop.attribute[0].g.node].count("Pad") == 2
    for x in (torch.randn(1, 3, 16, 16), -torch.ones(1, 3, 16, 16)):
        assert_outputs(content, [x], [Pastes()(x)])
