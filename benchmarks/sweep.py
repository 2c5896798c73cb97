"""Exports timm and torchvision architectures, untrained, and writes a Markdown table.

    python benchmarks/sweep.py [NAME...] [--batch dynamic] [--no-tensorrt] [-o FOLDER]

Each model runs in a process of its own, and its result is kept in FOLDER at once, so that an
interrupted sweep resumes. Every written file is compared with PyTorch again here, on another
input: a mismatch is a silent error, and makes the exit status 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

TIMM = """
    swin_tiny_patch4_window7_224 swinv2_tiny_window8_256 swinv2_cr_tiny_224 swin_s3_tiny_224
    maxvit_rmlp_pico_rw_256 maxxvitv2_nano_rw_256 coatnet_pico_rw_224 tiny_vit_5m_224
    mobilevit_xxs mobilevitv2_050 efficientformer_l1 efficientformerv2_s0 gcvit_xxtiny davit_tiny
    twins_svt_small twins_pcpvt_small pvt_v2_b0 edgenext_xx_small levit_128s efficientvit_b0
    efficientvit_m0 fastvit_sa12 nextvit_small focalnet_tiny_srf nest_tiny coat_lite_tiny
    crossvit_tiny_240 xcit_nano_12_p16_224 volo_d1_224 mvitv2_tiny hiera_tiny_224 halonet26t
    botnet26t_256 pit_ti_224 visformer_tiny poolformerv2_s12 convnext_atto repvit_m0_9
    swiftformer_xs shvit_s1
"""
TORCHVISION = "swin_t swin_v2_t maxvit_t convnext_tiny"
MODELS = [f"timm:{name}" for name in TIMM.split()] + [
    f"torchvision.models:{name}" for name in TORCHVISION.split()
]
COLUMNS = (
    "model",
    "nodes",
    "transposes",
    "rank",
    "ONNX Runtime",
    "OpenVINO",
    "native",
    "TensorRT",
    "result",
)
SILENT = "SILENT ERROR"


def measure(name: str, batch: str, tensorrt: bool) -> dict[str, Any]:
    import onnx_ir as ir

    from hvexport import HvexportError, export_onnx
    from hvexport.graph.temporary_model import TemporaryModel
    from hvexport.options.model import ModelOptions
    from hvexport.runtime.backends.registry import open_session
    from hvexport.runtime.backends.tensorrt.engine import build_engine
    from hvexport.runtime.tasks.budget import Budget
    from hvexport.runtime.tasks.comparison import compare_outputs
    from hvexport.sources.source import open_source
    from hvexport.targets.registry import TARGETS

    options: dict[str, Any] = {"untrained": True, "batch": batch}
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = export_onnx(name, Path(folder, "model.onnx"), **options)
        except HvexportError as error:
            return {"result": f"refused: {error}"}
        before, after = result.graph.before, result.graph.after
        row = {
            "nodes": f"{before.nodes} to {after.nodes}",
            "transposes": f"{before.transposes} to {after.transposes}",
            "rank": after.rank,
            "result": ", without ".join(["exact", *result.graph.skipped]),
            "faults": result.graph.skipped,
        }
        with open_source(name, ModelOptions(**options)) as source:
            feeds = source.sample(1234, batch=3 if batch == "dynamic" else None)
            expected = source.run(feeds)
        sessions = {
            column: partial(open_session, target, result.path)
            for target, column in (("onnxruntime", "ONNX Runtime"), ("openvino", "OpenVINO"))
        }
        native, model = TARGETS["native"], ir.load(result.path)
        if gap := native.not_covered(model):
            row["native"] = f"not covered: {gap}"
        else:
            saved = TemporaryModel(model, Path(folder))
            sessions["native"] = partial(native.open_for_accuracy, saved, None, {})
        for column, opened in sessions.items():
            got = opened().run(feeds)
            accuracy = compare_outputs(got, expected, "fp32", Budget(), source.task)
            row[column] = f"{accuracy.error:.1e}"
            if not accuracy.passed:
                row["result"] = SILENT
        try:
            row["TensorRT"] = "built" if tensorrt and build_engine(result.path) else "not tried"
        except HvexportError as error:
            row["TensorRT"] = f"refused: {error}"
    return row


def table(rows: list[dict[str, Any]]) -> str:
    lines = [COLUMNS, ["---"] * len(COLUMNS)]
    lines += [[str(row.get(column, "")).replace("|", r"\|") for column in COLUMNS] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="parts of listed names, or whole MODEL names")
    parser.add_argument("--batch", default="1")
    parser.add_argument("--no-tensorrt", action="store_true", help="build no TensorRT engines")
    parser.add_argument("--again", action="store_true", help="ignore the results kept so far")
    parser.add_argument("-o", "--output", type=Path, default=Path("out/sweep"))
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        row = measure(arguments.names[0], arguments.batch, not arguments.no_tensorrt)
        arguments.worker.write_text(json.dumps(row))
        return 0

    chosen = [
        name
        for part in arguments.names or [""]
        for name in [listed for listed in MODELS if part in listed] or [part]
    ]
    folder = arguments.output / f"batch-{arguments.batch}"
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in dict.fromkeys(chosen):
        kept = folder / f"{name.replace(':', '-').replace('/', '-')}.json"
        if arguments.again:
            kept.unlink(missing_ok=True)
        if not kept.exists():
            flags = ["--batch", arguments.batch, *["--no-tensorrt"] * arguments.no_tensorrt]
            subprocess.run([sys.executable, __file__, name, "--worker", kept, *flags], check=False)
        row = json.loads(kept.read_text()) if kept.exists() else {"result": "crashed"}
        rows.append({"model": f"`{name}`", **row})
        print(f"{name}: {row['result']}", file=sys.stderr, flush=True)
    (folder / "table.md").write_text(table(rows))
    print(table(rows), end="")
    return int(any(row["result"] in (SILENT, "crashed") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
