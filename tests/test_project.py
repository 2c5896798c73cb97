"""The shape of the code base, and the docs."""

import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compiling import linux_only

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


def test_the_index_lists_every_page():
    index = (ROOT / "docs/README.md").read_text()
    pages = {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}
    assert not [name for name in pages if f"]({name}" not in index]


@pytest.mark.parametrize("script", ["docs/reference.py", "benchmarks/chart.py"])
def test_generated_pages_are_up_to_date(script):
    for path, content in runpy.run_path(str(ROOT / script))["pages"]().items():
        assert path.read_text(encoding="utf-8") == content, f"run: python {script}"


TUTORIAL_MODEL = """
import hybrids, torch

def make_net():
    return torch.nn.Sequential(torch.nn.AvgPool2d(224 // hybrids.SIZE), hybrids.Hybrid())
"""


@linux_only
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_tutorials_commands_work(tmp_path, monkeypatch, capfd, brief_benchmarks):
    """hvexport's own commands run in this process, which has already imported PyTorch."""
    import hybrids
    import torch

    from hvexport.cli import app

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("CMAKE_BUILD_TYPE", "None")  # quick to compile
    Path("net.py").write_text(TUTORIAL_MODEL)
    torch.save(hybrids.trained().state_dict(prefix="1."), "best.pth")
    shutil.copy(hybrids.write_images(Path("images"), 24, seed=1) / "red/0.png", "photo.jpg")
    tutorial = (ROOT / "docs/tutorial.md").read_text()
    for language, block in re.findall(r"```(\w*)\n(.*?)```", tutorial, re.DOTALL):
        lines = map(shlex.split, block.splitlines())
        for command in [["python3", "-c", block]] if language == "python" else lines:
            if command[0] == "hvexport":
                status = app(command[1:], standalone_mode=False)
            else:
                status = subprocess.run(command).returncode
            assert status == 0, (command, capfd.readouterr())
    out, err = capfd.readouterr()
    assert re.findall(r"^\[(\d)/8\]", err, re.MULTILINE) == list("12345678")
    assert re.search(r"^native/int8.* pass\n\nSelected native/.*IMAGE`\.$", out, re.MULTILINE)
    assert re.search(r"^red [01]\.\d+$", out, re.MULTILINE) and out.endswith(": pass\n")
