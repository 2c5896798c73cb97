"""Times each command through the CLI and the API, with its peak memory.

python benchmarks/commands.py DATA [PART...]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import CASES, markdown
from PIL import Image

CLI = [str(Path(sys.executable).with_name("hvexport"))]
RECIPES = Path(__file__).resolve().parents[1] / "models"
WAYS = ("CLI", "API", "stock")
STOCK_EXPORT = """import hvexport, onnx, onnxsim, sys, torch
model = hvexport.create_model(sys.argv[1])
torch.onnx.export(model, (torch.randn(1, 3, 224, 224),), "stock.onnx", external_data=False)
onnx.save(onnxsim.simplify("stock.onnx")[0], "stock.onnx")"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def both(command, *arguments, function=None, **keywords):
    """The same call as a CLI command and as API code. Each keyword becomes a flag."""
    flags = [word for name, value in keywords.items() for word in (f"--{name}", value)]
    call = f"import hvexport; hvexport.{function or command}(*{arguments!r}, **{keywords!r})"
    return {"CLI": [*CLI, command, *arguments, *flags], "API": python(call)}


def timed(label, ways, work, rounds=1):
    """A row of median seconds for each way and their peak memory, from interleaved runs."""
    seconds, peaks = {way: [] for way in ways}, dict.fromkeys(ways, 0)
    for _ in range(rounds):
        for way, command in ways.items():
            start = time.perf_counter()
            with (work / "log").open("w") as log:
                process = subprocess.Popen(command, cwd=work, stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{label} failed:\n{(work / 'log').read_text()}")
            seconds[way].append(time.perf_counter() - start)
            peaks[way] = max(peaks[way], usage.ru_maxrss * 1024 / 1e9)
    cells = {way: f"{statistics.median(seconds[way]):.3g} s, {peaks[way]:.2f} GB" for way in ways}
    row = [label, *(cells.get(way, "") for way in WAYS)]
    print(*row, sep=" | ", file=sys.stderr)
    return row


def quick(data, work):
    for word in ("--help", "list"):
        yield timed(f"`{word}`", {"CLI": [*CLI, word]}, work, 5)
    yield timed("`doctor`", both("doctor"), work, 5)


def export(data, work):
    for model, rounds in (("mixformer-b0", 1), ("mixformer-b1", 3), ("mixformer-b6", 1)):
        ways = both("onnx", model, function="export_onnx") | {"stock": python(STOCK_EXPORT, model)}
        yield timed(f"`onnx {model}`", ways, work, rounds)


def images(data, work):
    case = CASES["mixformer-b1"]
    few, val = case.folders(data).values()
    many = work / "many"
    many.mkdir()
    for number, file in enumerate(sorted(few.iterdir()) * 10):
        Image.open(file).rotate(number // 100).save(many / f"{number}.jpg")
    folders = {"100": str(few), "1,000": str(many)}
    given = {"weights": str(case.model_options(data)["weights"]), "val": str(val), "output": "b1"}
    for target, count, way in (
        ("onnxruntime", "100", "CLI"),
        ("openvino", "100", "CLI"),
        ("openvino", "1,000", "API"),
    ):
        ways = both("build", case.model, target=target, calibration=folders[count], **given)
        label = f"`build mixformer-b1 --target {target}`, {count} images"
        yield timed(label, {way: ways[way]}, work)
    for count, folder in folders.items():
        yield timed(f"`verify`, {count} images", both("verify", "b1", val=folder), work)
        yield timed(f"`predict`, {count} images", both("predict", "b1", folder), work)


def bundles(data, work):
    val = CASES["mixformer-b1"].folders(data)["calibration"]
    for model in ("mixformer-b0", "mixformer-b6"):
        steps = {
            "build": both("build", model, output=model),
            "verify": both("verify", model, val=str(val)),
            "bench": both("bench", model),
            "predict": both("predict", model, str(min(val.iterdir()))),
            "report": both("report", model, function="write_report"),
            "load": {"API": both("load", model)["API"]},
            "check": both("check", str(RECIPES / f"{model}.toml")),
        }
        yield from (timed(f"`{name}`, {model}", ways, work) for name, ways in steps.items())


def main():
    parts = {part.__name__: part for part in (quick, export, images, bundles)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        rows = [row for name in args.parts for row in parts[name](args.data.resolve(), Path(work))]
    print(markdown(["command", *WAYS], rows))


if __name__ == "__main__":
    main()
