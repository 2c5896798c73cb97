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
STOCK_EXPORT = """import hvexport, onnx, onnxsim, sys, torch
model = hvexport.create_model(sys.argv[1])
torch.onnx.export(model, (torch.randn(1, 3, 224, 224),), "stock.onnx", external_data=False)
onnx.save(onnxsim.simplify("stock.onnx")[0], "stock.onnx")"""


def python(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def api(function, *arguments, **keywords):
    return python(f"import hvexport; hvexport.{function}(*{arguments!r}, **{keywords!r})")


def timed(commands, work, rounds=1):
    """Rows of median seconds and peak memory, from interleaved runs."""
    runs = {label: [] for label in commands}
    for _ in range(rounds):
        for label, command in commands.items():
            start = time.perf_counter()
            with (work / "log").open("w") as log:
                process = subprocess.Popen(command, cwd=work, stdout=log, stderr=log)
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"{label} failed:\n{(work / 'log').read_text()}")
            runs[label].append((time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9))
    for label, found in runs.items():
        seconds, gigabytes = zip(*found, strict=True)
        row = [label, f"{statistics.median(seconds):.2f}", f"{max(gigabytes):.2f}"]
        print(*row, file=sys.stderr)
        yield row


def quick(data, work):
    return timed({f"`{word}`": [*CLI, word] for word in ("--help", "list", "doctor")}, work, 5)


def export(data, work):
    for model, rounds in (("mixformer-b0", 1), ("mixformer-b1", 3), ("mixformer-b6", 1)):
        commands = {
            f"`onnx {model}`": [*CLI, "onnx", model],
            f"`export_onnx`, {model}": api("export_onnx", model),
            f"`torch.onnx.export` and onnxsim, {model}": python(STOCK_EXPORT, model),
        }
        yield from timed(commands, work, rounds)


def photos(data, work):
    case = CASES["mixformer-b1"]
    few, val = case.folders(data).values()
    (work / "many").mkdir()
    for number, file in enumerate(sorted(few.iterdir()) * 10):
        Image.open(file).rotate(number // 100).save(work / "many" / f"{number}.jpg")
    weights = case.model_options(data)["weights"]
    build = [*CLI, "build", case.model, "--weights", weights, "--val", val, "--calibration"]
    commands = {
        f"`build mixformer-b1 --target {target}`, {count} photos": [
            *build,
            folder,
            "--target",
            target,
        ]
        for target, count, folder in (
            ("onnxruntime", "100", few),
            ("openvino", "100", few),
            ("openvino", "1,000", work / "many"),
        )
    }
    return timed(commands, work)


def bundles(data, work):
    val = str(CASES["mixformer-b1"].folders(data)["calibration"])
    photo = str(next(Path(val).iterdir()))
    for model in ("mixformer-b0", "mixformer-b6"):
        steps = {
            "build": (["-o", model], {"output": model}),
            "verify": (["--val", val], {"val": val}),
            "bench": ([], {}),
            "predict": ([photo], {"images": photo}),
            "report": ([], {}),
        }
        for name, (flags, keywords) in steps.items():
            function = "write_report" if name == "report" else name
            commands = {
                f"`{name}`, {model}": [*CLI, name, model, *flags],
                f"`hvexport.{function}`, {model}": api(function, model, **keywords),
            }
            yield from timed(commands, work)
        yield from timed({f"`hvexport.load`, {model}": api("load", model)}, work)


def main():
    parts = {part.__name__: part for part in (quick, export, photos, bundles)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        rows = [row for name in args.parts for row in parts[name](args.data.resolve(), Path(work))]
    print(markdown(["command", "seconds", "peak GB"], rows))


if __name__ == "__main__":
    main()
