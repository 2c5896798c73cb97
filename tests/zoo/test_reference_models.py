"""The reference models against the logits of their original implementations.

`reference/NAME.json` lists the original checkpoint's tensors as `[shape, mean, std]`, from which
seeded weights are rebuilt. `reference/NAME.npz` maps an input shape to the original's logits.
"""

import json
import pickle
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import hvexport
from hvexport import InputError
from hvexport.data.dataset import open_samples
from hvexport.options.model import ModelOptions
from hvexport.runtime.tasks.output_error import relative_error
from hvexport.sources.source import open_source
from hvexport.zoo.catalog import CATALOG

SMALLEST = ["mixformer-b0", "transcnn-small", "hat-net-tiny"]


def seeded_tensor(name, shape, mean, std):
    noise = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    return (mean + std * 3**0.5 * noise).astype(np.float32)


def check_against_original(name, folder, scratch):
    specs = json.loads((folder / f"{name}.json").read_text())
    weights = {key: seeded_tensor(key, *spec) for key, spec in specs.items()}
    if name.startswith("mixformer"):
        file = scratch / "original.pdparams"
        file.write_bytes(pickle.dumps(weights, protocol=4))
    else:
        file = scratch / "original.pth"
        torch.save({key: torch.from_numpy(value) for key, value in weights.items()}, file)
    model = hvexport.create_model(name, str(file))
    file.unlink()
    assert sum(p.numel() for p in model.parameters()) == CATALOG[name].parameters
    with np.load(folder / f"{name}.npz") as logits, torch.no_grad():
        for shape, expected in logits.items():
            dims = [int(n) for n in shape.split("x")]
            x = seeded_tensor(shape, dims, 0, 1) + seeded_tensor(
                "offset", [*dims[:2], 1, 1], 0, 0.5
            )
            assert relative_error(model(torch.from_numpy(x)).numpy(), expected) < 1e-5


@pytest.mark.parametrize("name", SMALLEST)
def test_small_models_match_the_originals(name, tmp_path):
    check_against_original(name, Path(__file__).parent / "reference", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CATALOG if name not in SMALLEST])
def test_large_models_match_the_originals(name, data_folder, tmp_path):
    check_against_original(name, data_folder / "reference", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "top1"), [("mixformer-b1", 66.6), ("transcnn-small", 75.7), ("hat-net-tiny", 58.7)]
)
def test_flower_checkpoints_reach_their_top1(name, top1, data_folder):
    options = ModelOptions(weights=data_folder / "weights" / f"{name}-flowers.safetensors")
    with open_source(name, options) as source:
        images = open_samples(data_folder / "data/flowers/val", source.inputs, source.preprocessing)
        answers = [source.run(feeds)["output"].argmax() for feeds in images]
    assert round(100 * np.mean(answers == images.class_indices(source.classes)), 1) == top1


@pytest.mark.parametrize("name", SMALLEST)
def test_untrained_outputs_follow_the_input_without_amplifying_noise(name):
    with open_source(name, ModelOptions()) as source:
        image = source.sample(1)["input"]
        nudged = image + 1e-3 * np.random.RandomState(0).randn(*image.shape).astype("f")
        images = np.concatenate([image, nudged, source.sample(2)["input"]])
        base, near, other = source.run({"input": images})["output"]
    assert not source.trained
    assert relative_error(other, base) > 0.1
    assert relative_error(near, base) < 5e-3


def test_untrained_weights_repeat_and_leave_the_random_stream_alone():
    state = torch.get_rng_state()
    first = hvexport.create_model("mixformer-b0")
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    second = hvexport.create_model("mixformer-b0")
    assert all(
        map(torch.equal, first.state_dict().values(), second.state_dict().values(), strict=True)
    )
    assert not any(module.training for module in first.modules())


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("mixformer-b0", (24, 48, 96, 192)),
        ("transcnn-small", (64, 64, 128, 256)),
        ("hat-net-tiny", (48, 96, 240, 384)),
    ],
)
def test_features_are_the_stage_maps_at_any_batch(name, widths):
    model = hvexport.create_model(name, features=True, depths=(1, 1, 1, 1))
    side = CATALOG[name].size
    free = ({0: torch.export.Dim.DYNAMIC},)
    traced = torch.export.export(model, (torch.zeros(2, 3, side, side),), dynamic_shapes=free)
    with torch.no_grad():
        shapes = [tuple(m.shape) for m in traced.module()(torch.zeros(3, 3, side, side))]
    assert shapes == [(3, c, side >> (i + 2), side >> (i + 2)) for i, c in enumerate(widths)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixformer-b0", {"size": 200}, "multiple of 32, such as 192x192 or 224x224"),
        ("transcnn-small", {"size": 224}, "multiple of 256, such as 256x256$"),
        ("hat-net-tiny", {"size": "224x256"}, "224x224 or 224x448"),
        ("mixformer_b1", {}, "did you mean mixformer-b1"),
        ("transcnn-small", {"pretrained": True}, "no published weights"),
        ("transcnn-small", {"args": "grids=(2,2)"}, "cannot take --arg"),
        ("mixformer-b0", {"args": "colour=red"}, "colour"),
        ("mixformer-b0", {"size": 8192}, "past the limit"),
    ],
)
def test_impossible_requests_name_the_cure(name, options, message):
    with pytest.raises(InputError, match=message), open_source(name, ModelOptions(**options)):
        pass


def test_other_grids_take_other_sizes():
    args = ["grids=[(2,2,2),(2,2,1),(2,1,1),(1,1,1)]", "num_classes=3", "depths=(1,1,1,1)"]
    with open_source("transcnn-small", ModelOptions(size="64x96", args=args)) as source:
        assert source.run(source.sample(0))["output"].shape == (1, 3)


def test_the_catalog_and_options_need_no_heavy_imports():
    code = "import sys, hvexport.zoo.catalog, hvexport.options.model; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy"} & set(loaded)
