import argparse
import collections
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import hvexport
from hvexport import InputError
from hvexport.sources.checkpoints.loading import check_finite, load_checkpoint
from hvexport.sources.checkpoints.reading import read_checkpoint
from hvexport.zoo.mixformer import MixingBlock

PADDLE_BLOCK = Path(__file__).parent / "reference" / "one-block.pdparams"


class Config(dict):
    """A dict subclass with attributes, as yacs and Lightning store."""


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 4))


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def load(path, key=None):
    model = net(99)
    return model, load_checkpoint(model, read_checkpoint(path), key)


def same(model, state):
    return all(torch.equal(t, state[name].to(t.dtype)) for name, t in model.state_dict().items())


def training_checkpoint(state):
    model = net(5)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 1, 1)).sum().backward()
    optimizer.step()
    return {
        "model": state,
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), device=torch.device("cpu")),
        "config": Config(depth=2, sizes={1, 2}),
        "history": collections.defaultdict(list, loss=[np.float32(0.5)]),
        "names": np.array(["a", None], object),
        "random": np.random.RandomState(0),
    }


LAYOUTS = {
    "bare": lambda s: s,
    "state_dict": lambda s: {"state_dict": s, "epoch": 3},
    "parallel": lambda s: prefixed("module.", s),
    "compiled": lambda s: {"model": prefixed("module._orig_mod.", s)},
    "lightning": lambda s: {"state_dict": prefixed("net.", s) | {"loss.weight": torch.ones(4)}},
    "ema": lambda s: {"model": net(2).state_dict(), "model_ema": prefixed("module.", s)},
    "flat ema": lambda s: net(2).state_dict() | prefixed("ema.", s),
    "no ema yet": lambda s: {"model": s, "model_ema": None},
    "averaged": lambda s: prefixed("module.", s) | {"n_averaged": torch.tensor(7)},
    "profiled": lambda s: s | {"0.total_ops": torch.zeros(1)},
    "no counters": lambda s: {k: v for k, v in s.items() if "num_batches" not in k},
    "parameters": lambda s: s | {"0.weight": nn.Parameter(s["0.weight"])},
    "training": training_checkpoint,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "how", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}]
)
def test_checkpoints_as_they_are_saved(layout, how, tmp_path):
    state = net(1).state_dict()
    torch.save(LAYOUTS[layout](state), tmp_path / "é.pth", **how)
    assert same(load(tmp_path / "é.pth")[0], state)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_any_float_type_loads_as_fp32(dtype, save, tmp_path):
    state = net(1).to(dtype).state_dict()
    save(state, tmp_path / "weights")
    model, _ = load(tmp_path / "weights")
    assert same(model, state)
    assert model[0].weight.dtype == torch.float32


def test_the_entry_taken_is_named_and_can_be_chosen(tmp_path):
    plain, averaged, file = net(1).state_dict(), net(2).state_dict(), tmp_path / "w.pth"
    torch.save({"model": plain, "model_ema": averaged}, file)
    assert "entry 'model_ema' (--weights-key takes another: 'model')" in load(file)[1]
    assert same(load(file, "model")[0], plain)
    with pytest.raises(InputError, match="has 'model', 'model_ema'"):
        load(file, "best")
    torch.save({"teacher": plain, "student": averaged}, file)
    with pytest.raises(InputError, match="several sets of weights"):
        load(file)


def test_shared_tensors_need_be_stored_only_once(tmp_path):
    saved, model = (nn.Sequential(layer, layer) for layer in (nn.Linear(2, 2), nn.Linear(2, 2)))
    safetensors.torch.save_model(saved, tmp_path / "w.safetensors")
    load_checkpoint(model, read_checkpoint(tmp_path / "w.safetensors"))
    assert same(model, saved.state_dict())


def test_every_misfit_is_listed_on_one_line(tmp_path):
    state = net(1).state_dict() | {"3.weight": torch.ones(5, 4), "4.weight": torch.ones(2)}
    state["0.weight"] = state["0.weight"].to(torch.int8)
    del state["1.running_var"]
    torch.save({"model": state}, tmp_path / "w.pth")
    with pytest.raises(InputError) as refusal:
        load(tmp_path / "w.pth")
    assert str(refusal.value).endswith(
        "1 missing: 1.running_var; 1 misshapen: 3.weight (file (5, 4), model (4, 4)); "
        "1 not floating-point: 0.weight; 1 unexpected: 4.weight"
    )


@pytest.mark.parametrize("numpy_core", [b"numpy._core", b"numpy.core"])
def test_a_real_paddle_file_has_its_linears_transposed(numpy_core, tmp_path):
    arrays = pickle.loads(PADDLE_BLOCK.read_bytes())
    file = PADDLE_BLOCK
    if numpy_core == b"numpy.core":
        file = tmp_path / "old.pdparams"
        file.write_bytes(pickle.dumps(arrays, protocol=2).replace(b"numpy._core", numpy_core))
    block = MixingBlock(
        len(arrays["norm1.weight"]), arrays["attn.relative_position_bias_table"].shape[1]
    )
    load_checkpoint(block, read_checkpoint(file))
    assert np.array_equal(block.attn.proj.weight.detach(), arrays["attn.proj.weight"].T)
    assert np.array_equal(block.attn.conv_norm.running_var, arrays["attn.conv_norm._variance"])
    assert np.array_equal(
        block.attn.relative_position_index, arrays["attn.relative_position_index"]
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("transcnn-small", r"26\.5 M .* not our transcnn-small"),
        ("hat-net-tiny", "earlier TransCNN"),
    ],
)
def test_the_authors_transcnn_is_named_as_the_cause_of_a_misfit(model, cause, tmp_path):
    names = ["blocks.0.0.attn.grid_norm.weight", "ds2.residual.weight"]
    torch.save({"model": dict.fromkeys(names, torch.ones(64))}, tmp_path / "theirs.pth")
    with pytest.raises(InputError, match=cause):
        hvexport.create_model(model, tmp_path / "theirs.pth")


def test_the_class_count_comes_from_the_checkpoint(tmp_path):
    trained = hvexport.create_model("mixformer-b0", num_classes=7, depths=(1, 1, 1, 1))
    torch.save({"model": prefixed("module.", trained.state_dict())}, tmp_path / "w.pth")
    model = hvexport.create_model("mixformer-b0", tmp_path / "w.pth", depths=(1, 1, 1, 1))
    assert same(model, trained.state_dict())


@pytest.mark.parametrize("save", [torch.save, lambda x, path: path.write_bytes(pickle.dumps(x))])
def test_pickled_code_is_never_run(save, tmp_path):
    marker, file = tmp_path / "ran", tmp_path / "w.pth"
    save({"w": np.ones(2), "extra": Calls(os.mkdir, str(marker))}, file)
    with pytest.raises(InputError, match="would run code"):
        read_checkpoint(file)
    save({"w": np.ones(2), "extra": Calls(Path.touch, marker)}, file)
    assert list(read_checkpoint(file).tensors) == ["w"]
    assert not marker.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_whole_models_are_refused(tmp_path):
    torch.save(net(1), tmp_path / "whole.pt")
    torch.jit._script.script(net(1)).save(tmp_path / "script.pt")
    for name in ("whole.pt", "script.pt"):
        with pytest.raises(InputError, match=r"save `model.state_dict\(\)`"):
            read_checkpoint(tmp_path / name)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("whole"), net(1).state_dict()
    torch.save(state, folder / "zip.pth")
    torch.save(state, folder / "old.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, folder / "w.safetensors")
    return folder, [file.read_bytes() for file in (*sorted(folder.iterdir()), PADDLE_BLOCK)]


@given(kind=st.integers(0, 3), share=st.floats(0, 0.98))
def test_a_truncated_file_is_refused(files, kind, share):
    folder, contents = files
    (folder / "cut").write_bytes(contents[kind][: int(share * len(contents[kind]))])
    with pytest.raises(InputError, match="truncated"):
        read_checkpoint(folder / "cut")


def test_nan_and_overflowed_weights_are_named_but_masks_pass():
    model = net(1)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    check_finite(model)
    model[0].bias.data[0], model[1].running_var[0] = torch.nan, torch.inf
    with pytest.raises(InputError, match=r"in 0.bias, 1.running_var:"):
        check_finite(model)
