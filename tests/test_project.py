"""The shape of the code base, and the README's commands."""

import ast
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("runtime", "data", "report", "options", "zoo", "sources", "graph", "rewrites", "capture"),
    *("quantize", "kernels", "targets", "export", "build", "package", "regression"),
    *("testing", "cli"),
]
SOURCE = {file.relative_to(ROOT / "hvexport"): file for file in ROOT.glob("hvexport/**/*.py")}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    files = [*(ROOT / "hvexport" / layer).rglob("*.py"), *(ROOT / "hvexport").glob(f"{layer}.py")]
    forbidden = [f"hvexport.{above}" for above in LAYERS[LAYERS.index(layer) + 1 :]]
    forbidden += ["torch", "onnx", "onnx_ir"] * (layer in ("runtime", "data", "report"))
    forbidden += ["rich", "typer", "filelock", "scipy"] * (layer in ("runtime", "data"))
    wrong = [
        (file.name, name)
        for file in files
        for name in imports(file)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in forbidden)
    ]
    assert files and not wrong


def test_every_package_has_its_place_in_the_order():
    tops = {name.parts[0].removesuffix(".py") for name in SOURCE}
    assert tops == {*LAYERS, "__init__", "__main__"}


def test_no_code_compares_with_a_targets_name():
    from hvexport.targets.registry import TARGETS

    found = [
        (str(name), node.lineno)
        for name, file in SOURCE.items()
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Compare)
        if any(isinstance(n, ast.Constant) and n.value in TARGETS for n in ast.walk(node))
    ]
    assert not found


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (
            r"torch\.(onnx\._internal|_subclasses|_ops|_C\.|fx\.experimental)",
            ["capture/torch_internals"],
        ),
        (r"(?<!published_)top1", ["runtime/tasks/"]),
    ],
)
def test_what_belongs_in_one_place_stays_there(pattern, homes):
    found = [name.as_posix() for name, f in SOURCE.items() if re.search(pattern, f.read_text())]
    assert found and not [name for name in found if not name.startswith((*homes, "zoo/"))]


def test_the_build_package_does_not_hide_the_build_function():
    code = "import hvexport.build.pipeline, hvexport; assert callable(hvexport.build)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("calibration/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / name if name else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), (
                page,
                name,
                anchor,
            )


def test_the_readmes_commands_work(tmp_path):
    Image.new("RGB", (320, 240), "olive").save(tmp_path / "photo.jpg")
    readme = (ROOT / "README.md").read_text()
    shell = "".join(re.findall(r"```sh\n(.*?)```", readme, re.DOTALL))
    commands = re.findall(r"^hvexport (.*)", shell, re.MULTILINE)
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert len(commands) >= 3 and examples
    runs = [["-m", "hvexport", *shlex.split(line, comments=True)] for line in commands]
    for arguments in [*runs, *(["-c", example] for example in examples)]:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, (arguments, done.stderr)
