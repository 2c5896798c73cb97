"""The examples, from their recipes, at a small size."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx_ir as ir
import pytest
from compiling import linux_only, sessions
from graphs import inputs, run
from PIL import Image

import hvexport
from hvexport.build.recipe import apply_recipe, read_recipe
from hvexport.data.dataset import open_samples
from hvexport.graph.edit import module_of
from hvexport.options.declaration import declared
from hvexport.options.export import ExportOptions
from hvexport.options.model import ModelOptions
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.sources.opening import open_model

EXAMPLES = Path(__file__).parents[1] / "examples"
BACKBONE = {"backbone": "mixformer-b0", "depths": (1, 1, 1, 1)}
DETECTOR = {"classes": 3, "width": 64, "size": 64}
SMALL = {
    "upernet": ("mixformer_upernet.toml", {"classes": 5, "width": 32}),
    "fcos": ("mixformer_fcos.toml", DETECTOR),
    "fcos without NMS": ("mixformer_fcos.toml", DETECTOR | {"nms": False}),
}


def small(name):
    recipe, args = SMALL[name]
    return EXAMPLES / recipe, {"size": 64, "args": BACKBONE | args}


def exported(name, folder):
    """The export has been verified against PyTorch on both runtimes."""
    recipe, changes = small(name)
    model, _, options = apply_recipe(recipe, None, changes)
    known = {key: value for key, value in options.items() if key in declared(ExportOptions)}
    result = hvexport.export_onnx(model, folder / "model.onnx", **known)
    assert not result.graph.skipped
    return ir.load(result.path)


@linux_only
def test_the_upernet_exports_and_compiles(tmp_path):
    model = exported("upernet", tmp_path)
    feeds = inputs(model)
    ((name, expected),) = run(model, feeds).items()
    assert expected.shape == (1, 5, 64, 64)
    assert relative_error(sessions(model)[0].run(feeds)[name], expected) < 2e-5


def test_fcos_exports_with_its_nms(tmp_path):
    model = exported("fcos", tmp_path)
    boxes, scores, labels = run(model, inputs(model)).values()
    assert len(scores) and boxes.shape == (len(scores), 4) and labels.shape == scores.shape


@pytest.mark.slow
def test_the_backbone_under_fcos_is_rewritten_like_a_bare_one(tmp_path):
    def in_blocks(model):
        kinds = (node.op_type for node in model.graph if ".blocks." in module_of(node))
        return Counter(kind for kind in kinds if kind != "Reshape")

    detector = exported("fcos", tmp_path)
    backbone = hvexport.create_model("mixformer-b0", features=True, depths=BACKBONE["depths"])
    bare = ir.load(hvexport.export_onnx(backbone, tmp_path / "bare.onnx", size=64).path)
    assert in_blocks(detector) == in_blocks(bare) and in_blocks(bare)["Softmax"] == 4


def test_the_segmenters_recipe_finds_the_file_that_training_writes():
    recipe = read_recipe(EXAMPLES / "swin_segmenter.toml")
    assert Path(recipe.options["weights"]) == EXAMPLES / "segmenter.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_a_whole_int8_build_passes(name, tmp_path):
    recipe, changes = small(name)
    hvexport.build(recipe, tmp_path / "net.bundle", threads=1, **changes)
    candidates = json.loads((tmp_path / "net.bundle/bundle.json").read_text())["candidates"]
    built = {own["target"] for own in candidates if own["precision"] == "int8" and own["files"]}
    has_native = name != "fcos" and sys.platform == "linux"
    assert built == {"onnxruntime", "openvino", *["native"] * has_native}


@pytest.mark.slow
def test_the_trained_segmenter_finds_what_it_was_shown(tmp_path):
    boxes, images, annotations = [(20, 30, 90, 100), (100, 60, 80, 80)], [], []
    for n, (x, y, width, height) in enumerate(boxes):
        image = Image.new("RGB", (200, 160), "white")
        image.paste("red" if n else "blue", (x, y, x + width, y + height))
        image.save(tmp_path / f"{n}.png")
        images.append({"id": n, "file_name": f"{n}.png", "width": 200, "height": 160})
        outline = [x, y, x + width, y, x + width, y + height, x, y + height]
        shape = {"segmentation": [outline], "area": width * height}
        annotations.append({"id": n, "image_id": n, "category_id": (7, 3)[n], **shape})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 7}, {"id": 3}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    weights = tmp_path / "net.safetensors"
    script = [sys.executable, EXAMPLES / "train_segmenter.py"]
    subprocess.run([*script, tmp_path, tmp_path / "coco.json", "-o", weights], check=True)
    options = ModelOptions(weights=weights, args={"classes": 3}, size=224, crop_mode="squash")
    with open_model(f"{EXAMPLES / 'swin_segmenter.py'}:segmenter", options) as source:
        feeds, _ = next(
            open_samples(tmp_path, source.inputs, source.preprocessing, None).batches(1)
        )
        (logits,) = source.run(feeds).values()
    mask = logits[0].argmax(0)
    assert (mask.shape, mask[14, 9], mask[1, 26]) == ((28, 28), 2, 0)
