import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tiny_transformers as tiny
import torch
import transformers as tf
from exporting import op_types
from PIL import Image

from hvexport import InputError, export_onnx
from hvexport.options.model import ModelOptions
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.sources.hf.loading import load_hf
from hvexport.sources.opening import open_model

BOXES = ("logits", "pred_boxes")
IMAGES = [
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (*size, 3), np.uint8))
    for size in ((50, 71), (120, 45))
]


def opened(model, **options):
    with open_model(model, ModelOptions(**options)) as source:
        return source


def prepared(model, **options):
    loaded = load_hf(model, ModelOptions(**options))
    with torch.no_grad():
        loaded.prepare(lambda: loaded.module(torch.ones(1, 3, *loaded.preprocessing.size)))
    return loaded


def image_folder(parent):
    (parent / "images").mkdir()
    for number, image in enumerate(IMAGES):
        image.save(parent / f"images/{number}.png")
    return parent / "images"


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def assert_same_outputs(run, preprocessing, model, processor):
    for image in IMAGES:
        with torch.no_grad():
            expected = model(**processor(image, return_tensors="pt"))
        for name, array in run({"pixel_values": preprocessing(image)[None]}).items():
            assert relative_error(array, expected[name].numpy()) < 1e-5, name


@pytest.mark.parametrize(
    ("name", "task", "settings", "outputs"),
    [
        ("swin", "classification", {}, ("logits",)),
        ("vit", "classification", {}, ("logits",)),
        ("dinov2", "embedding", {"output": "pooler_output"}, ("pooler_output",)),
        ("segformer", "segmentation", {"ignore_index": 255, "reduce_labels": True}, ("logits",)),
        ("upernet", "segmentation", {"ignore_index": 255, "reduce_labels": False}, ("logits",)),
        ("yolos", "detection", {"activation": "softmax"}, BOXES),
        ("detr", "detection", {"activation": "softmax"}, BOXES),
        ("conditional-detr", "detection", {"activation": "sigmoid"}, BOXES),
    ],
)
def test_the_repository_describes_the_model(name, task, settings, outputs, tmp_path):
    parts = tiny.make(name)
    model = tiny.save(tmp_path, *parts)
    loaded, source = prepared(model), opened(model)
    assert (loaded.task, loaded.task_settings, source.outputs) == (task, settings, outputs)
    assert loaded.labels == (None if task == "embedding" else ("cat", "dog", "bird"))
    assert source.task.name == task
    assert source.trained and source.options.dynamic_size == (task == "detection")
    assert_same_outputs(source.run, source.preprocessing, *parts)


@pytest.mark.parametrize(
    "name",
    [
        n if n in ("dinov2", "detr") else pytest.param(n, marks=pytest.mark.slow)
        for n in tiny.MODELS
    ],
)
def test_the_file_equals_the_processor_and_the_model(name, tmp_path):
    parts = tiny.make(name)
    model = tiny.save(tmp_path / name, *parts)
    result = export_onnx(model, tmp_path / "model.onnx", val=image_folder(tmp_path))
    assert not result.graph.skipped and list(result.inputs) == ["pixel_values"]
    assert name != "detr" or "Where" not in op_types(result.path.read_bytes())  # no padding masks
    session = open_session("onnxruntime", result.path.read_bytes(), threads=1)

    def run(feeds):
        return dict(zip(result.outputs, session.infer([feeds["pixel_values"]]), strict=True))

    assert_same_outputs(run, result.preprocessing, *parts)


def test_a_large_input_is_verified_within_the_processors_limits(tmp_path):
    options = {"size": 600, "crop_mode": "shorter", "max_side": 700, "dynamic_size": True}
    convolution = torch.nn.Conv2d(3, 2, 8, 8)
    result = export_onnx(convolution, tmp_path / "a.onnx", val=image_folder(tmp_path), **options)
    shapes = result.graph.verified_at
    assert {"1x3x600x700", "1x3x700x600", "1x3x345x346"} <= set(shapes)
    assert max(int(side) for shape in shapes for side in shape.split("x")) == 700


def test_outputs_can_be_chosen_from_all_that_the_model_has(tmp_path):
    source = opened(tiny.save(tmp_path, *tiny.make("dinov2")), keep_outputs="last_hidden_state")
    assert source.outputs == ("last_hidden_state",)


def test_a_given_size_is_fixed_unless_it_is_to_be_dynamic(tmp_path):
    model, processor = tiny.make("detr")
    name = tiny.save(tmp_path, model, processor)
    fixed = opened(name, size="40x56")
    assert not fixed.options.dynamic_size
    squashing = tf.DetrImageProcessorPil(size={"height": 40, "width": 56})
    assert_same_outputs(fixed.run, fixed.preprocessing, model, squashing)
    assert opened(name, size=32, dynamic_size=True).preprocessing(IMAGES[0]).shape == (3, 32, 45)
    assert not opened(name, crop_mode="letterbox").options.dynamic_size


def test_position_embeddings_follow_the_size(tmp_path):
    assert opened(tiny.save(tmp_path, *tiny.make("vit")), size=48).inputs[0].shape == (1, 3, 48, 48)


def test_one_size_does_not_change_the_model_for_the_next(tmp_path):
    model, processor = tiny.make("swin")
    source = opened(tiny.save(tmp_path, model, processor))
    with pytest.raises(RuntimeError):  # smaller than a window
        source.run(source.sample(0, size=(16, 16)))
    feeds = source.sample(0)
    expected = model(torch.tensor(feeds["pixel_values"])).logits.detach().numpy()
    assert relative_error(source.run(feeds)["logits"], expected) < 1e-5


def test_a_model_with_an_empty_parameter_can_be_untrained(tmp_path):
    assert not opened(tiny.save(tmp_path, *tiny.make("yolos")), untrained=True).trained


def test_arguments_change_the_configuration(tmp_path):
    name = tiny.save(tmp_path, *tiny.make("vit"))
    assert prepared(name, args={"problem_type": "multi_label_classification"}).task == "multilabel"
    first, second = (opened(name, args={"num_labels": 7}, untrained=True) for _ in range(2))
    assert first.run(first.sample(0))["logits"].shape == (1, 7)
    assert not first.trained and first.labels is None and first.weights_hash == second.weights_hash
    for args, cause in [
        ({"num_labels": 7}, "do not fit.*classifier"),
        ({"num_hidden_layers": 2}, "would be random"),
        ({"depht": 2}, "--arg depht"),
        ({"trust_remote_code": True}, "never runs"),
    ]:
        with pytest.raises(InputError, match=cause):
            opened(name, args=args)


def test_weights_load_under_the_saved_names_and_the_modules(tmp_path):
    model, processor = tiny.make("vit")
    tiny.save(tmp_path / "trained", model)
    name = tiny.save(tmp_path / "bare", model.config, processor)
    with pytest.raises(InputError, match="--weights or --untrained"):
        opened(name)
    saved = safetensors.torch.load_file(tmp_path / "trained/model.safetensors")
    for tensors in (saved, model.state_dict()):
        torch.save({"state_dict": {f"net.{k}": v for k, v in tensors.items()}}, tmp_path / "a.ckpt")
        source = opened(name, weights=tmp_path / "a.ckpt")
        assert_same_outputs(source.run, source.preprocessing, model, processor)


def test_a_head_that_the_checkpoint_lacks_is_refused(tmp_path):
    model, processor = tiny.make("vit")
    name = tiny.save(tmp_path, model.vit, processor)
    embedding = prepared(name)
    assert embedding.task_settings == {"output": "class_token"} and "pooler" in embedding.note
    edit_json(tmp_path / "config.json", architectures=["ViTForImageClassification"])
    with pytest.raises(InputError, match=r"would be random: classifier\.bias"):
        opened(name)


@pytest.mark.parametrize("name", ["swin", "upernet"])
def test_features_are_the_stages_maps(name, tmp_path):
    source = opened(tiny.save(tmp_path, *tiny.make(name)), features=True)
    assert [m.shape for m in source.run(source.sample(0)).values()] == [(1, 8, 8, 8), (1, 16, 4, 4)]


def test_a_head_that_is_not_decoded_has_no_task(tmp_path):
    config = tf.SwinConfig(**tiny.SWIN, encoder_stride=8)
    name = tiny.save(tmp_path, tf.SwinForMaskedImageModeling(config))
    assert prepared(name).task is None
    source = opened(name)
    assert source.outputs == ("reconstruction",) and "no image processor" in source.notes[0]


def test_an_unsupported_processor_needs_a_stated_resize(tmp_path):
    processor = tf.DPTImageProcessorPil(size=tiny.SQUARE, keep_aspect_ratio=True)
    name = tiny.save(tmp_path, tiny.make("vit")[0], processor)
    with pytest.raises(InputError, match=r"keep_aspect_ratio.*--crop-mode"):
        opened(name)
    assert opened(name, crop_mode="squash").preprocessing.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}),
        ("config.json", {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}),
        (
            "preprocessor_config.json",
            {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}},
        ),
    ],
)
def test_the_repositorys_code_is_not_run(file, fields, tmp_path):
    name = tiny.save(tmp_path, *tiny.make("vit"))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(tmp_path / file, **fields)
    with pytest.raises(InputError, match="needs code from its repository"):
        opened(name)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_of_tensors_loads_and_one_with_code_does_not(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    model, processor = tiny.make("vit")
    name = tiny.save(tmp_path, model, processor)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert opened(name).trained
    torch.save({"weight": Touch()}, tmp_path / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(InputError, match="could run code"):
        opened(name)
    assert not (tmp_path / "ran").exists()


def test_bad_folders_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="names no folder"):
        opened(f"hf:{tmp_path / 'absent'}")
    with pytest.raises(InputError, match=r"no config\.json"):
        opened(f"hf:{tmp_path}")
    name = tiny.save(tmp_path, tf.BertConfig())
    with pytest.raises(InputError, match="does not take images"):
        opened(name)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(InputError, match="JSON"):
        opened(name)
    monkeypatch.setitem(sys.modules, "transformers.utils", None)
    with pytest.raises(InputError, match=r"hvexport\[hf\]"):
        opened(name)
