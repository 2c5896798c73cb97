"""Benchmarks what `hvexport build` selects against the stock tools, in one process per model.

    python benchmarks/speed.py DATA [CASE...]

Each runtime and its plugin are compared with the fastest stock file on that runtime that is within
the budget. The native target is compared with the fastest on either runtime.

A run that was stopped goes on where it left off, unless the code, the CPU or a package has changed.
"""

import argparse
import hashlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

import numpy as np
from cases import CASES, GROUPS, HEADLINE, markdown

RUNTIMES = ("onnxruntime", "openvino")
TARGETS = (*RUNTIMES, "native")
SHORTLISTED = 2
SIDE = 1024


def peak_rate(threads):
    """MACs per millisecond in one large INT8 MatMul, which gives a lower bound on latency."""
    from onnx import numpy_helper, parser

    from hvexport.runtime.backends.registry import open_session
    from hvexport.runtime.bench.timing import time_interleaved

    model = parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        g (uint8[{SIDE},{SIDE}] x) => (int32[{SIDE},{SIDE}] y) {{ y = MatMulInteger(x, w) }}"""
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones((SIDE, SIDE), np.int8), "w"))
    session = open_session("onnxruntime", model.SerializeToString(), threads=threads)
    call = partial(session.infer, [np.ones((SIDE, SIDE), np.uint8)])
    return SIDE**3 / time_interleaved({"peak": call}, 1)["peak"].quantiles_ms[2]


def closest(times, ours, peers):
    """The fastest stock file and our speed-up over it, paired by round to cancel machine drift."""
    ratios = {key: np.median(np.divide(times[key].round_ms, times[ours].round_ms)) for key in peers}
    return min(ratios.items(), key=lambda item: item[1])


def shortlist(case, data, folder):
    """The fastest stock files that are within the budget, and the inputs to time them on.

    Each has a key of (runtime, name, whether it is true FP32).
    """
    from stock import StockAccuracy, StockTools

    from hvexport.build.recipe import apply_recipe
    from hvexport.data.dataset import open_samples
    from hvexport.options.build import BuildOptions
    from hvexport.options.declaration import options_from
    from hvexport.runtime.bench.timing import time_interleaved
    from hvexport.sources.opening import open_model

    model, _, given = apply_recipe(case.model, None, case.model_options(data))
    options = options_from(BuildOptions, given)
    with open_model(model, options.of_model()) as source:
        calibration, val = (
            open_samples(path, source.inputs, source.preprocessing, source.labels)
            for path in case.limited_folders(data, folder).values()
        )
        batches = [feeds for feeds, _ in calibration.batches(source.batch)]
        inputs = list(batches[0].values())
        tools = StockTools(source, batches, folder / "stock")
        stock, budget = tools.sessions(case.threads), source.task.with_defaults(options.budget)
        accuracy = StockAccuracy(source, val, budget, tools.folder)

        def passes(key):
            return key[2] or accuracy.passes("/".join(key[:2]), stock[key])

        # Accuracy control has nothing to repair in a file that is within the budget.
        if (start := ("openvino", tools.controlled, False)) in stock and not passes(start):
            stock |= tools.with_accuracy_control(case.threads)
        calls = {key: partial(session.infer, inputs) for key, session in stock.items()}
        screening = time_interleaved(calls, 0, min_rounds=2, min_runs=2)
        ranked, kept = sorted(stock, key=lambda key: min(screening[key].round_ms)), []
        for runtime in RUNTIMES:
            own = [key for key in ranked if key[0] == runtime]
            kept += [*islice(filter(passes, own), SHORTLISTED), *[key for key in own if key[2]][:2]]
    return {key: calls[key] for key in kept}, inputs


def rows_of(manifest):
    """For each row of the table, its FP32 candidate and the one that the build found fastest."""
    groups = defaultdict(list)
    for item in (item for item in manifest.kept if item.latency):
        groups[item.target + " plugin" * item.name.endswith("-plugin")].append(item)
    return {
        row: (own[0], min(own, key=lambda item: item.latency.p50_ms)) for row, own in groups.items()
    }


def measure(name, data, work, seconds, targets):
    import onnx_ir as ir

    import hvexport
    from hvexport.graph.shapes import infer_shapes
    from hvexport.quantize.points import total_macs
    from hvexport.runtime.bench.timing import time_interleaved
    from hvexport.runtime.bundle.folder import Bundle

    case, folder = CASES[name], work / name
    options = {"threads": case.threads} | case.model_options(data)
    options |= case.limited_folders(data, folder)
    options |= {"targets": targets, "plugins": not set(targets or RUNTIMES).isdisjoint(RUNTIMES)}
    start = time.perf_counter()
    bundle = Bundle(hvexport.build(case.model, folder / "bundle", **options))
    result = {"build_s": time.perf_counter() - start, "rows": {}}
    stock, inputs = shortlist(case, data, folder)
    rows = rows_of(bundle.manifest)
    ours = {
        item.key: partial(bundle.open(item, case.threads).infer, inputs)
        for pair in rows.values()
        for item in pair
    }
    times = time_interleaved(stock | ours, seconds)
    portable = ir.load(bundle.path("model.onnx"))
    infer_shapes(portable)
    result["floor_ms"] = total_macs(portable.graph) / peak_rate(case.threads)
    for row, (exact, chosen) in rows.items():
        peers = [key for key in stock if chosen.target in (key[0], "native")]
        if not peers:
            continue
        best, speedup = closest(times, chosen.key, peers)
        result["rows"][row] = {
            "ms": times[chosen.key].p50_ms,
            "precision": chosen.shown_precision,
            "error": chosen.accuracy.error,
            "stock": "/".join(best[:2]),
            "stock_ms": times[best].p50_ms,
            "speedup": speedup,
            "fp32_speedup": closest(times, exact.key, [key for key in peers if key[2]])[1],
        }
    return result


def table(results):
    lines, targets = [], sorted({row for result in results.values() for row in result["rows"]})
    for target in targets:
        for name, result in results.items():
            if own := result["rows"].get(target):
                lines.append(
                    [
                        *(name, target, f"{own['ms']:.1f} ({own['precision']})"),
                        f"{own['stock_ms']:.1f} ({own['stock']})",
                        f"**{own['speedup']:.2f}x**",
                        f"{own['fp32_speedup']:.2f}x",
                        f"{own['ms'] / result['floor_ms']:.1f}x",
                        f"{own['error']:.3f}",
                    ]
                )
    headings = ["model", "runtime", "hvexport ms", "best stock ms", "speed-up", "FP32 against FP32"]
    text = markdown([*headings, "over the floor", "error"], lines)
    references = [results[name]["rows"] for name in list(HEADLINE)[:3] if name in results]
    for target in targets:
        if len(speedups := [own[target]["speedup"] for own in references if target in own]) == 3:
            mean = statistics.geometric_mean(speedups)
            text += f"\n\nGeometric mean of the three reference models on {target}: {mean:.2f}x"
    return text


def describe_setup(seconds, targets):
    """What a result depends on."""
    import hvexport
    from hvexport.runtime.machine import this_machine

    digest, machine = hashlib.sha256(), this_machine()
    for folder in (Path(hvexport.__file__).parent, Path(__file__).parent):
        for file in sorted(folder.rglob("*")):
            if file.suffix in (".py", ".c", ".cpp", ".h"):
                digest.update(file.read_bytes())
    return {
        "source": digest.hexdigest(),
        "cpu": f"{machine.cpu} ({', '.join(machine.instruction_sets)})",
        "packages": sorted({f"{own.name} {own.version}" for own in distributions()}),
        "seconds": seconds,
        "targets": list(targets),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "cases", nargs="*", default=list(HEADLINE), help=f"any of {', '.join([*GROUPS, *CASES])}"
    )
    parser.add_argument("--work", type=Path, default=Path("out/speed"))
    parser.add_argument("--seconds", type=float, default=30, help="of the final benchmark")
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=())
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = [name for given in args.cases for name in GROUPS.get(given, [given])]
    files = {name: args.work / f"{name}.json" for name in names}
    setup = describe_setup(args.seconds, args.targets)
    for name, file in files.items():
        if args.alone:
            result = measure(name, args.data, args.work, args.seconds, args.targets)
            file.write_text(json.dumps(result | {"setup": setup}))
        elif not file.exists() or json.loads(file.read_text()).get("setup") != setup:
            settings = ["--work", args.work, "--seconds", str(args.seconds), "--alone"]
            settings += ["--targets", *args.targets]
            subprocess.run([sys.executable, __file__, args.data, name, *settings], check=True)
    if not args.alone:
        print(f"{setup['cpu']}\n")
        print(table({name: json.loads(file.read_text()) for name, file in files.items()}))


if __name__ == "__main__":
    main()
