"""Compare our median latencies with OpenVINO's benchmark_app, on a bundle's OpenVINO candidates.

    python benchmarks/benchmark_app.py BUNDLE [--threads N]

The two take turns on the same input, and are compared round for round.
Exits with 1 if they differ by over 10%.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from hvexport.runtime.backends.openvino.session import cpu_properties
from hvexport.runtime.bench.timing import time_interleaved
from hvexport.runtime.bundle.folder import Bundle
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.machine import this_machine, usable_cores
from hvexport.runtime.text import aligned

TOLERANCE = 0.10
_ELEMENT_TYPES = {"float32": "f32", "uint8": "u8"}


def their_median(bundle: Bundle, candidate: Candidate, threads: int, seconds: int) -> float:
    feeds = bundle.samples()[0][0]
    shapes = ",".join(f"{name}{list(x.shape)}".replace(" ", "") for name, x in feeds.items())
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.json")
        properties = cpu_properties(candidate.settings, threads)
        config.write_text(json.dumps({"CPU": {key: str(v) for key, v in properties.items()}}))
        files = {name: Path(folder, f"{index}.npy") for index, name in enumerate(feeds)}
        for name, file in files.items():
            np.save(file, feeds[name])
        command = [
            *(str(Path(sys.executable).with_name("benchmark_app")), "-d", "CPU", "-api", "sync"),
            *("-m", str(bundle.path(candidate.files[0])), "-load_config", str(config)),
            *("-hint", "latency", "-t", str(seconds), "-data_shape", shapes),
            *("-i", ",".join(f"{name}:{file}" for name, file in files.items())),
            *("-ip", _ELEMENT_TYPES[bundle.manifest.inputs[0].dtype]),
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    found = re.search(r"Median:\s+([\d.]+) ms", done.stdout)
    if found is None:
        raise SystemExit(f"benchmark_app gave no median:\n{done.stdout[-2000:]}{done.stderr}")
    return float(found[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", type=Bundle)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=int, default=1, help="for each tool, in each round")
    args = parser.parse_args()

    rows, agree = [["candidate", "hvexport ms", "benchmark_app ms", "difference"]], True
    for candidate in args.bundle.candidates(["openvino"]):
        session = args.bundle.open(candidate, args.threads)
        run = partial(session.run, args.bundle.samples()[0][0])
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(time_interleaved({"ours": run}, args.seconds)["ours"].p50_ms)
            theirs.append(their_median(args.bundle, candidate, args.threads, args.seconds))
        our_ms, their_ms = statistics.median(ours), statistics.median(theirs)
        difference = statistics.median(np.divide(ours, theirs)) - 1
        agree &= abs(difference) <= TOLERANCE
        rows.append([candidate.name, f"{our_ms:.2f}", f"{their_ms:.2f}", f"{difference:+.1%}"])
    print(f"{args.bundle.manifest.title} on {this_machine()}, threads: {args.threads}")
    print(aligned(rows, [False, True, True, True]))
    return 0 if agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
