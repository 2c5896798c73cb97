"""Benchmarks what `hvexport build` selects against the stock tools, in one process per model.

    python benchmarks/speed.py DATA [CASE...]

The comparison is with the fastest stock file on the same runtime that is within the budget. The
native target is compared with the fastest on either runtime.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from cases import CASES, HEADLINE, WIDER, markdown

RUNTIMES = ("onnxruntime", "openvino")
TARGETS = (*RUNTIMES, "native")
SHORTLISTED = 3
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


def measure(name, data, work, seconds, targets):
    import onnx_ir as ir
    from stock import StockTools

    import hvexport
    from hvexport.data.dataset import open_samples
    from hvexport.graph.shapes import infer_shapes
    from hvexport.options.model import ModelOptions
    from hvexport.quantize.points import total_macs
    from hvexport.runtime.bench.timing import time_interleaved
    from hvexport.runtime.bundle.folder import Bundle
    from hvexport.runtime.tasks.validation import compare
    from hvexport.sources.source import open_source

    case, folder = CASES[name], work / name
    options, images = case.model_options(data), case.folders(data)
    start = time.perf_counter()
    settings = {"targets": targets, "threads": case.threads, **options, **images}
    bundle = Bundle(hvexport.build(case.model, folder / "bundle", **settings))
    build_seconds, manifest = time.perf_counter() - start, bundle.manifest
    with open_source(case.model, ModelOptions(**options)) as source:
        calibration, val = (
            open_samples(p, source.inputs, source.preprocessing) for p in images.values()
        )
        batches = [feeds for feeds, _ in calibration.batches(manifest.batch)]
        tools = StockTools(source, batches, folder / "stock")
        stock = {(t, label): (exact, s) for t, label, exact, s in tools.sessions(case.threads)}
        inputs = list(batches[0].values())
        calls = {key: partial(session.infer, inputs) for key, (_, session) in stock.items()}
        screening = time_interleaved(calls, 0, min_rounds=2)

        def within_budget(key):
            def run(feeds):
                return dict(
                    zip(source.outputs, stock[key][1].infer(list(feeds.values())), strict=True)
                )

            found = compare(
                reference,
                {"stock": run},
                val,
                manifest.batch,
                source.task,
                exact={},
                with_metrics=source.trained,
            )
            return found["stock"].result("int8", manifest.budget).passed

        exact_run, known = bundle.open(next(c for c in manifest.kept if c.name == "fp32")).run, {}

        def reference(feeds):
            key = hash(tuple(array.tobytes() for array in feeds.values()))
            if key not in known:
                known[key] = exact_run(feeds)
            return known[key]

        candidates = {}
        for target in RUNTIMES:
            ranked = sorted(
                (k for k in stock if k[0] == target), key=lambda k: min(screening[k].round_ms)
            )
            passing = filter(within_budget, ranked)
            keys = [key for key, _ in zip(passing, range(SHORTLISTED), strict=False)]
            keys += [key for key in ranked if stock[key][0]][:2]
            candidates |= {key: calls[key] for key in keys}
        for target in targets:
            ours = hvexport.load(bundle.folder, target=target, threads=case.threads)
            exact = next(c for c in bundle.candidates([target]) if c.name == "fp32")
            candidates[target, "ours"] = partial(ours, *inputs)
            candidates[target, "ours in fp32"] = partial(
                bundle.open(exact, case.threads).infer, inputs
            )
    times = time_interleaved(candidates, seconds)
    portable = ir.load(bundle.path("model.onnx"))
    infer_shapes(portable)
    result = {"build_s": build_seconds}
    result["floor_ms"] = total_macs(portable.graph) / peak_rate(case.threads)
    for target in targets:
        rivals = [target] if target in RUNTIMES else RUNTIMES
        peers = [key for key in times if key in stock and key[0] in rivals]
        best, speedup = closest(times, (target, "ours"), peers)
        exact_peers = [key for key in peers if stock[key][0]]
        chosen = next(c for c in bundle.candidates([target]) if manifest.is_selected(c))
        result[target] = {
            "ms": times[target, "ours"].p50_ms,
            "precision": chosen.shown_precision,
            "error": chosen.accuracy.error,
            "stock": "/".join(best),
            "stock_ms": times[best].p50_ms,
            "speedup": speedup,
            "fp32_speedup": closest(times, (target, "ours in fp32"), exact_peers)[1],
        }
    return result


def table(results, targets):
    rows = []
    for target in targets:
        for name, result in results.items():
            own = result[target]
            rows.append(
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
    text = markdown([*headings, "over the floor", "logit error"], rows)
    references = [results[name] for name in list(HEADLINE)[:3] if name in results]
    for target in targets if len(references) == 3 else ():
        mean = statistics.geometric_mean(r[target]["speedup"] for r in references)
        text += f"\n\nGeometric mean of the three reference models on {target}: {mean:.2f}x"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "cases", nargs="*", default=list(HEADLINE), help=f"or any of {', '.join(WIDER)}"
    )
    parser.add_argument("--work", type=Path, default=Path("out/speed"))
    parser.add_argument("--seconds", type=float, default=30, help="of the final benchmark")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    names = list(WIDER) if args.cases == ["wider"] else args.cases
    for name in names:
        if args.alone:
            result = measure(name, args.data, args.work, args.seconds, args.targets)
            (args.work / f"{name}.json").write_text(json.dumps(result))
        else:
            settings = ["--work", args.work, "--seconds", str(args.seconds), "--alone"]
            settings += ["--targets", *args.targets]
            subprocess.run([sys.executable, __file__, args.data, name, *settings], check=True)
    if not args.alone:
        results = {name: json.loads((args.work / f"{name}.json").read_text()) for name in names}
        print(table(results, args.targets))


if __name__ == "__main__":
    main()
