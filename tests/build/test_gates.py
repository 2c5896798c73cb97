"""Damage that a build must see, and conditions that it must not mistake for a result."""

import json

import hybrids
import numpy as np
import pytest
import torch
from torch import nn

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.runtime.backends.onnxruntime import session as onnxruntime

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

UNTUNED = {f"{t}/{p}": {} for t in ("onnxruntime", "openvino") for p in ("fp32", "bf16", "int8")}


class Headed(nn.Module):
    """The trained hybrid, with `head` applied to its logits and its first feature map."""

    def __init__(self, head):
        super().__init__()
        self.net, self.head = hybrids.trained(), head

    def forward(self, x):
        return self.head(self.net(x), self.net.down(self.net.stem(x)))


@pytest.fixture
def build(colour_images, tmp_path):
    def call(model, **options):
        options = {**colour_images, "targets": ["onnxruntime"], "tuning": UNTUNED, **options}
        return hvexport.build(model, tmp_path / "bundle", **options)

    return call


def int8(result):
    return next(item for item in result.manifest.candidates if item.name == "int8")


@pytest.mark.parametrize("columns", [1, 3])
def test_an_offset_does_not_shrink_a_regressions_error(build, columns):
    plain = int8(build(Headed(lambda y, _: y[:, :1] / 20))).accuracy.error
    shifted = build(Headed(lambda y, _: y[:, :columns] / 20 + 37))
    assert int8(shifted).accuracy.error >= 0.7 * plain > 1e-4
    assert int8(shifted).accuracy.agreement is None and not shifted.manifest.task.scores


def test_the_scores_need_not_come_first(build, colour_images):
    result = build(Headed(lambda y, x: {"map": x, "embedding": x.mean((2, 3)), "logits": y}))
    assert result.manifest.task.scores[0] == "logits" and result.manifest.labels == list(
        hybrids.COLOURS
    )
    assert int8(result).accuracy.agreement == 1 and int8(result).accuracy.top1 > 0.9
    assert "45 images are too few to tell a top-1 loss" in str(result)
    verified = hvexport.verify(result, colour_images["val"])
    assert verified.passed and verified.candidates[1].accuracy.top1 == int8(result).accuracy.top1
    image = colour_images["val"] / "red/0.png"
    assert hvexport.predict(result, image).predictions[0].classes[0].label == "red"


def test_a_label_map_is_held_to_its_share_of_pixels(build, colour_images):
    model = Headed(lambda _, x: 100 + x.argmax(1))
    result = build(model, precision="int8", tuning={})
    files = sorted(colour_images["val"].rglob("*.png"))
    loaded = hvexport.load(result)
    images = loaded.preprocess(*files)
    differing = np.mean(loaded(images) != model.eval()(torch.tensor(images)).numpy())
    assert 0 < differing == pytest.approx(int8(result).accuracy.error, rel=0.1)
    with pytest.raises(CheckFailed, match=r"differs in .*% of its values"):
        build(model, precision="int8", budget={"min_agreement": 1 - float(differing) / 2})


@pytest.mark.parametrize("version", [1, 2])
def test_a_table_notices_that_the_models_code_changed(build, tmp_path, version):
    table = json.loads((build(hybrids.trained()).path / "calibration.json").read_text())
    if version == 1:
        del table["probe"]
    (tmp_path / "table.json").write_text(json.dumps(table | {"format_version": version}))
    options = {"calibration": tmp_path / "table.json", "val": None, "precision": "int8"}
    assert build(hybrids.trained(), batch=2, size=48, **options).manifest.selected
    changed = hybrids.trained()
    changed.stem[2] = nn.LeakyReLU(-8.0)
    with pytest.raises(InputError if version > 1 else CheckFailed, match=r"[Cc]alibrate again"):
        build(changed, **options)


def test_a_busy_machine_gets_the_default_choices_and_no_speed_up(build, busy_machine):
    result = build(hybrids.trained(), tuning={}, threads=2)
    assert result.manifest.busy and result.manifest.selected["onnxruntime"].candidate == "int8"
    assert "onnxruntime/int8 was not tuned" in str(result) and "speed-up" not in str(result)
    assert int8(result).tuning["heads"] == "in place"


def test_only_timed_sessions_spin(build, monkeypatch):
    options, spinning = onnxruntime._options, []

    def record(settings):
        spinning.append(settings.get("session.intra_op.allow_spinning") != "0")
        return options(settings)

    monkeypatch.setattr(onnxruntime, "_options", record)
    result = build(hybrids.trained())
    assert sum(spinning) == len(result.manifest.candidates) < len(spinning)


def configured(token, folders, depth):
    return hybrids.trained()


def test_text_arguments_stay_out_of_the_bundle(build):
    args = {"token": "hf_secret", "folders": ["/home/secret"], "depth": [2, 6]}
    result = build(f"{__file__}:configured", args=args, precision="fp32")
    assert result.manifest.source.options["args"]["depth"] == "[2, 6]"
    files = (file for file in result.path.rglob("*") if file.is_file())
    assert not [file for file in files if b"secret" in file.read_bytes()]


class Detector(nn.Module):
    def forward(self, images):
        cells = nn.functional.avg_pool2d(images[0], 4).flatten(1).T
        return cells[(cells[:, 0] > 1.2) & (cells[:, 1] < -0.9) & (cells[:, 2].abs() < 1)] * 2


def test_a_list_of_images_in_and_any_number_of_rows_out(build, colour_images):
    examples = {"example_args": ([torch.zeros(3, 32, 32)],), "size": None}
    result = build(Detector(), precision="fp32", targets=[], **examples)
    assert hvexport.verify(result, colour_images["val"]).passed
    model = hvexport.load(result)
    image = model.preprocess(colour_images["val"] / "red/0.png")
    np.testing.assert_allclose(model(image), Detector()([torch.tensor(image)]), rtol=1e-5)
    with pytest.raises(InputError, match="empty for all of these images"):
        hvexport.verify(result, [np.zeros((3, 32, 32), np.float32)])
