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
    *("runtime", "report", "options", "zoo", "graph", "rewrites", "capture", "quantize"),
    *("targets", "jobs", "testing", "cli"),
]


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
    forbidden += ["torch", "onnx", "onnx_ir"] * (layer in ("runtime", "report"))
    wrong = [
        (file.name, name)
        for file in files
        for name in imports(file)
        if any(f"{name}.".startswith(f"{prefix}.") for prefix in forbidden)
    ]
    assert files and not wrong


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
