"""Each task from `build` to `predict`, on models that really find things."""

import json
import re

import hybrids
import numpy as np
import onnx
import pytest
import scenes
import torch
from PIL import Image
from torch import nn
from typer.testing import CliRunner

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.cli import app
from hvexport.options.model import TASK_NAMES
from hvexport.regression.recipe_check import check_recipe
from hvexport.runtime.tasks.boxes import overlaps
from hvexport.runtime.tasks.registry import TASKS

pytestmark = pytest.mark.usefixtures("brief_benchmarks")

UNTUNED = {"onnxruntime/fp32": {}, "onnxruntime/int8": {}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    scenes.write_scenes(folder / "calibration", 8, seed=1)
    return folder, scenes.write_scenes(folder / "val", 10, seed=2)


@pytest.fixture
def build(data, tmp_path):
    def call(model, **options):
        usual = {"calibration": data[0] / "calibration", "val": data[0] / "val", "threads": 1}
        usual |= {"size": scenes.SIZE, "targets": ["onnxruntime"], "tuning": UNTUNED}
        return hvexport.build(model, tmp_path / "bundle", **usual | options)

    return call


def int8(result):
    return next(item for item in result.manifest.candidates if item.name == "int8")


def test_the_help_lists_every_task():
    assert set(TASK_NAMES) == set(TASKS)


def test_a_segmenter(build, data, tmp_path):
    result = build(scenes.Segmenter(), labels=scenes.NAMES, precision="int8")
    accuracy, (file, (mask, _)) = int8(result).accuracy, next(iter(data[1].items()))
    assert accuracy.samples == 10 and accuracy.agreement > 0.99 and accuracy.miou > 0.9
    assert "the metrics are from only 10 of your images" in str(result)
    assert accuracy.reference_miou == result.manifest.reference.metrics["miou"]
    assert re.search(
        r"on 10 inputs: pixel agreement .*mIoU loss .*at most 1\).* in output", str(result)
    )
    assert hvexport.verify(result, data[0] / "val").candidates[1].accuracy.miou == accuracy.miou

    found = hvexport.load(result).predict(np.asarray(Image.open(file)))
    assert (found.mask == mask).mean() > 0.96 and found.labels[0] == "background"
    (saved,) = hvexport.predict(result, file, save=tmp_path / "out").predictions
    assert np.array_equal(Image.open(saved.saved[0]), found.mask)
    assert Image.open(saved.saved[1]).size == mask.shape[::-1]

    page = hvexport.write_report(result, tmp_path / "report.html").read_text()
    assert page.count("data:image/jpeg") == 8 and "mIoU loss" in page
    assert (
        "<img" not in hvexport.write_report(result, tmp_path / "r.html", images=False).read_text()
    )
    assert not [path for path in result.path.rglob("*.json") if "scene" in path.read_text()]


@pytest.mark.parametrize(
    ("layout", "options"),
    [("queries", {}), ("grid", {}), ("lists", {"crop_mode": "letterbox", "anchor": "top-left"})],
)
def test_a_detector(build, data, tmp_path, layout, options):
    coco = data[0] / "val/objects.json"
    result = build(scenes.Detector(layout), labels=list(scenes.COLOURS), val=coco, **options)
    accuracy, (file, (_, boxes)) = int8(result).accuracy, next(iter(data[1].items()))
    assert result.manifest.task.layout == layout and accuracy.passed
    assert (accuracy.boxes, accuracy.missed_boxes, accuracy.new_boxes) == (30, 0, 0)
    assert accuracy.reference_map > 0.8 and hvexport.verify(result).passed

    found = hvexport.load(result, candidate="int8").predict(file)
    assert sorted(found.labels) == sorted(scenes.COLOURS)
    assert overlaps(found.boxes, boxes[found.class_ids]).diagonal().min() > 0.85
    command = ["predict", str(result.path), str(coco), "--save", str(tmp_path / "out")]
    assert "red at " in CliRunner().invoke(app, command).output
    entries = json.loads((tmp_path / "out/coco_results.json").read_text())
    pairs = [(entry["image_id"], entry["category_id"]) for entry in entries]
    assert sorted(pairs) == [(image, kind) for image in range(100, 110) for kind in (10, 20, 30)]


def test_a_stated_task_is_kept_in_the_onnx_file(tmp_path):
    options = {"size": 16, "task": "segmentation", "task_args": ["ignore_index=0"]}
    first = hvexport.export_onnx(scenes.Segmenter(), tmp_path / "a.onnx", **options)
    assert (first.preprocessing.crop_mode, first.preprocessing.crop) == ("squash", 1)
    again = hvexport.build(first.path, tmp_path / "b", targets="onnxruntime", tuning=UNTUNED)
    assert again.manifest.task.ignore_index == 0
    assert again.manifest.preprocessing == first.preprocessing


def test_images_keep_their_shape_when_resized_by_the_shorter_side(build, data):
    files = list(data[1])
    options = {"crop_mode": "shorter", "max_side": 96, "precision": "int8", "val": iter(files)}
    result = build(scenes.Segmenter(), task="segmentation", **options)
    model, (mask, _) = hvexport.load(result, candidate="int8"), data[1][files[0]]
    assert len({model.preprocess(file).shape for file in files}) > 5
    assert (model.predict(files[0]).mask == mask).mean() > 0.96
    with pytest.raises(InputError, match="give --dynamic-size"):
        hvexport.export_onnx(result.path / "model.onnx", result.path.parent / "again.onnx")


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.segmenter = hybrids.trained(), scenes.Segmenter()

    def forward(self, x):
        return {"classes": self.net(x), "seg": self.segmenter(x)}


def test_keep_output_drops_the_work_behind_the_others(tmp_path):
    whole = hvexport.export_onnx(TwoHeads(), tmp_path / "whole.onnx", size=32)
    for model, size in ((TwoHeads(), 32), (whole.path, None)):
        kept = hvexport.export_onnx(model, tmp_path / "kept.onnx", size=size, keep_outputs="seg")
        assert list(kept.outputs) == ["seg"] and kept.task == "segmentation"
        assert "Softmax" not in {node.op_type for node in onnx.load(kept.path).graph.node}
    with pytest.raises(InputError, match="no output 'mask': it has classes, seg"):
        hvexport.export_onnx(TwoHeads(), tmp_path / "kept.onnx", size=32, keep_outputs="mask")


@pytest.mark.parametrize("task", [None, "multilabel", "embedding", "tensor"])
def test_one_vector_has_several_readings(build, colour_images, tmp_path, task):
    model, file = hybrids.trained(), colour_images["val"] / "red/0.png"
    result = build(model, task=task, precision="fp32", **colour_images)
    loaded = hvexport.load(result)
    found = loaded.predict(file)
    expected = model(torch.tensor(loaded.preprocess(file)))[0].detach()
    shown = hvexport.predict(result, file, save=tmp_path / "out")
    assert ("give --task" in str(shown)) == (task is None)
    saved = np.load(shown.predictions[0].saved[0])
    wanted = {None: expected.softmax(0), "multilabel": expected.sigmoid()}.get(task, expected)
    np.testing.assert_allclose(saved["output"][0] if task == "tensor" else saved, wanted, atol=1e-4)
    if task in (None, "multilabel"):
        assert found.class_ids[0] == 2 and found.scores[0] == pytest.approx(
            float(wanted[2]), abs=1e-4
        )


def test_results_for_files_of_one_name_stay_apart(build, colour_images, tmp_path):
    result = build(hybrids.trained(), precision="fp32", **colour_images)
    found = hvexport.predict(result, colour_images["val"], save=tmp_path / "out").predictions
    assert len({item.saved[0] for item in found}) == len(list(tmp_path.rglob("*.npy"))) == 45


def test_a_recipe_gates_on_the_users_metric(data, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import scenes\n"
        "make = scenes.Segmenter\n"
        "def largest_error(outputs, reference):\n"
        "    return abs(outputs['output'] - reference['output']).max()\n"
    )
    recipe = tmp_path / "mine.toml"
    text = (
        'model = "mine.py:make"\nmetric = "mine.py:largest_error"\nsize = 32\nthreads = 1\n'
        f'targets = ["onnxruntime"]\nprecisions = ["int8"]\nval = "{data[0]}/val"\n'
        f'calibration = "{data[0]}/calibration"\n[budget]\nmax_metric_loss = 1\n'
    )
    recipe.write_text(text)
    built = hvexport.build(recipe, tmp_path / "bundle", tuning=UNTUNED)
    assert 1e-4 < int8(built).accuracy.metric < 1 and "largest_error" in str(built)
    assert "mine.py:largest" not in (built.path / "bundle.json").read_text()
    assert "largest_error was not checked" in str(hvexport.verify(built))
    command = ["verify", str(built.path), "--val", f"{data[0]}/val"]
    checked = CliRunner().invoke(app, [*command, "--metric", f"{tmp_path}/mine.py:largest_error"])
    assert "(within 1 of 0)" in checked.output
    assert check_recipe(recipe, update=True).wrote
    recipe.write_text(text.replace("loss = 1", "loss = 1e-4"))
    assert "further than 0.0001 from 0" in str(check_recipe(recipe).failures)
    recipe.write_text('task = "segmentation"\n' + text)
    assert "the task was tensor, and is now segmentation" in str(check_recipe(recipe).failures)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"task": "detection"},
            r"detection needs .* the model gives output float32\[1, 4, 32, 32\]",
        ),
        ({"task": "pose"}, "there is no task 'pose'"),
        ({"task": "segmentation", "task_args": {"nms_iou": 0.5}}, "no setting 'nms_iou'"),
        ({"task": "segmentation", "task_args": {"ignore_index": "x"}}, "ignore_index takes int"),
        ({"metric": "nowhere.py:f"}, "there is no file nowhere.py"),
        ({"metric": lambda outputs: 0}, "two dictionaries of NumPy arrays, with the keys output"),
        ({"fill": 0, "crop_mode": "squash"}, "give --crop-mode letterbox"),
    ],
)
def test_what_does_not_fit_is_refused(build, options, message):
    with pytest.raises(InputError, match=message):
        build(scenes.Segmenter(), precision="fp32", **options)


def test_the_agreement_limit_applies_to_masks(build):
    with pytest.raises(CheckFailed, match="pixel agreement is"):
        build(
            scenes.Segmenter(), task="segmentation", precision="int8", budget={"min_agreement": 1}
        )
