import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvexport import InputError
from hvexport.options.model import ModelOptions
from hvexport.runtime.tensor_spec import InputSpec


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("size", 224, (224, 224)),
        ("size", "256X320", (256, 320)),
        ("size", [64, 96], (64, 96)),
        ("batch", "8", 8),
        ("batch", "dynamic", "dynamic"),
        (
            "args",
            ["a=1", "b=(2,3)", "c=x=y", "d=false"],
            {"a": 1, "b": (2, 3), "c": "x=y", "d": False},
        ),
        ("inputs", "mask=1x8:bool", (InputSpec("mask", (1, 8), "bool"),)),
        ("inputs", [(1, 2)], (InputSpec("", (1, 2)),)),
        ("inputs", {"ids": np.zeros((1, 3), "int64")}, (InputSpec("ids", (1, 3), "int64"),)),
        ("mean", "0.5, 0.4,0.3", (0.5, 0.4, 0.3)),
        ("std", 0.5, (0.5,)),
        ("labels", "cat, dog", ("cat", "dog")),
    ],
)
def test_spellings(name, given, value):
    options = ModelOptions(**{name: given})
    assert getattr(options, name) == value
    assert dataclasses.replace(options) == options


@pytest.mark.parametrize(
    "options",
    [
        *({"size": size} for size in (0, "-4", "3x224x224", "big", 100_000, 22.5, "")),
        *({"batch": batch} for batch in (0, "many", 10**6)),
        {"opset": 9},
        {"args": ["depth"]},
        {"inputs": ["1x3:complex64"]},
        {"mean": "red"},
        {"labels": "missing.txt"},
        {"weights": "w.pth", "untrained": True},
        {"weights_key": "ema"},
        {"size": 8, "inputs": ["1x3x8x8"]},
    ],
)
def test_bad_values_are_refused(options):
    with pytest.raises(InputError):
        ModelOptions(**options)


@given(st.sampled_from(["size", "batch", "args", "inputs", "mean"]), st.text("0123x=:,.-a([{ "))
def test_any_text_is_taken_or_refused_by_name(name, text):
    try:
        options = ModelOptions(**{name: text})
    except InputError as error:
        assert name in str(error)
    else:
        assert not isinstance(getattr(options, name), str)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\ufeffcafé, crème\r\ndog\r\n\r\n"),
        ("names.json", '["café, crème", "dog"]'),
        ("names.json", '{"1": "dog", "0": "café, crème"}'),
        ("names.json", '{"dog": 1, "café, crème": 0}'),
    ],
)
def test_class_name_files(name, content, tmp_path):
    (tmp_path / name).write_bytes(content.encode())
    assert ModelOptions(labels=str(tmp_path / name)).labels == ("café, crème", "dog")
