import inspect
import json
import pydoc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.main import get_command

import hvexport
from hvexport import InputError
from hvexport.build.recipe import KEYS, MAX_BYTES, apply_recipe, read_recipe
from hvexport.cli import app
from hvexport.options.build import BuildOptions
from hvexport.options.declaration import declared
from hvexport.options.model import ModelOptions
from hvexport.runtime.tasks.budget import Budget
from hvexport.zoo.catalog import CATALOG

FULL = """# caf\u00e9
version = 1
model = "src/net.py:make"
weights = "best.pth"
weights_key = "ema"
size = "64x96"
targets = ["openvino"]
precisions = ["fp32", "int8"]
calibration = "../photos"
threads = 2

[args]
depth = 2
width = 8

[budget]
int8_error = 0.1
min_agreement = 0.99

[engine]
max_batch = 4

[check]
latency_loss = 0.3
"""


def write(folder, content):
    path = folder / "net.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_paths_are_relative_to_the_recipe(tmp_path):
    recipe = read_recipe(write(tmp_path, FULL))
    assert recipe.model == f"{tmp_path}/src/net.py:make"
    assert recipe.options["weights"] == f"{tmp_path}/best.pth"
    assert recipe.options["calibration"] == f"{tmp_path}/../photos"
    assert recipe.options["budget"] == Budget(int8_error=0.1, min_agreement=0.99)
    assert recipe.tolerances.latency_loss == 0.3
    assert recipe.baseline_path == tmp_path / "net.baseline.json"
    for name in ("timm:resnet18", "package.module:make", "mixformer-b0"):
        assert read_recipe(write(tmp_path, f'model = "{name}"')).model == name
    assert read_recipe(write(tmp_path, 'model = "a.onnx"')).model == f"{tmp_path}/a.onnx"


def test_a_recipe_saved_on_windows_reads_the_same(tmp_path):
    clean = read_recipe(write(tmp_path, FULL))
    assert read_recipe(write(tmp_path, FULL.replace("\n", "\r\n").encode("utf-8-sig"))) == clean


def test_every_option_is_a_flag_a_keyword_and_a_recipe_key():
    options = declared(BuildOptions)
    no_key = {name for name, option in options.items() if option.recipe_key not in KEYS}
    assert no_key == {"tuning", "replay", "example_args", "example_kwargs"}
    assert list(inspect.signature(hvexport.build).parameters) == ["model", "output", *options]
    flags = {flag for item in get_command(app).commands["build"].params for flag in item.opts}
    assert {option.flag for option in options.values() if option.kind.flag_type} <= flags
    assert {"--int8-error", "--compute-capability"} <= flags
    for function, keyword in ((hvexport.build, "calibration"), (hvexport.export_onnx, "val")):
        page = pydoc.render_doc(function, renderer=pydoc.plaintext)
        assert f"{keyword}: Images" in page and "size: int | str" in page and "**" not in page


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("precison = ['int8']", "did you mean precisions?"),
        ("Dynamic-Size = true", "did you mean dynamic_size?"),
        ("[budgets]", "did you mean budget?"),
        ("[budget]\nint8_eror = 0.1", "did you mean int8_error?"),
        ("int8_error = 0.1", "did you mean int8_error, in [budget]?"),
        ("[budget]\nthreads = 1", "did you mean threads, at the top of a recipe?"),
        ("[check]\nzzz = 1", "there are error_growth, "),
        ("untrained = 'false'", "untrained takes true or false"),
        ("threads = true", "threads takes a whole number"),
        ("targets = []", "targets is empty"),
        ("targets = ['onnx']", "unknown target 'onnx'"),
        ("size = 0", "for size"),
        ("[budget]\nmin_agreement = 97", "a fraction from 0 to 1"),
        ("[check]\nlatency_loss = 20", "a fraction from 0 to 1"),
        ("[check]\nsize_growth = nan", "a fraction of 0 or more"),
        ("version = 2", "upgrade hvexport"),
        ("size = 224x224", "line 2"),
        ("#" * MAX_BYTES, "too large"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_cure(tmp_path, text, message):
    path = write(tmp_path, f"model = 'mixformer-b0'\n{text}")
    with pytest.raises(InputError) as caught:
        read_recipe(path)
    assert str(path) in str(caught.value)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"), [("", "name the model"), (FULL.encode("utf-16"), "save it as UTF-8")]
)
def test_a_file_that_is_no_recipe(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_recipe(write(tmp_path, content))


def test_options_override_the_recipe(tmp_path):
    given = {"untrained": True, "target": "onnxruntime", "args": ["depth=3"]}
    given |= {"inputs": ["1x3x8x8"], "budget": {"int8_error": 0.3}}
    _, output, options = apply_recipe(write(tmp_path, FULL), None, given)
    assert output == "net.bundle"
    assert not {"weights", "weights_key", "size"} & options.keys()
    assert (options["targets"], options["threads"]) == ("onnxruntime", 2)
    assert options["args"] == {"depth": 3, "width": 8}
    assert options["budget"] == Budget(int8_error=0.3, min_agreement=0.99)
    assert apply_recipe("mixformer-b0", None, {"size": 64}) == ("mixformer-b0", None, {"size": 64})


_SCALARS = st.booleans() | st.integers(-2, 300) | st.floats(-2, 2) | st.text("ax1=,:.~", max_size=5)


@given(st.dictionaries(st.sampled_from(sorted(KEYS)), _SCALARS | st.lists(_SCALARS), max_size=2))
def test_any_values_are_read_or_refused_clearly(tmp_path, values):
    lines = [f"{key} = {json.dumps(value)}" for key, value in ({"model": "m"} | values).items()]
    try:
        assert read_recipe(write(tmp_path, "\n".join(lines))).model
    except InputError as error:
        assert "net.toml" in str(error)


def test_every_reference_model_has_a_recipe():
    recipes = (Path(__file__).parents[2] / "models").glob("*.toml")
    assert {read_recipe(path).model for path in recipes} >= CATALOG.keys()


def test_labels_may_be_the_names_themselves(tmp_path):
    (tmp_path / "net.toml").write_text('model = "mixformer-b0"\nlabels = "cat,dog"')
    assert ModelOptions(**read_recipe(tmp_path / "net.toml").options).labels == ("cat", "dog")
