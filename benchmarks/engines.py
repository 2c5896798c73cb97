"""Builds TensorRT engines in FP32 and FP16 for every reference model and Swin-T, untrained.

python benchmarks/engines.py [--int8] [MODEL...]
"""

import sys
import tempfile
from pathlib import Path

from cases import markdown

import hvexport
from hvexport.zoo.catalog import CATALOG

PRECISIONS = ["fp32", "fp16", *["int8"] * ("--int8" in sys.argv)]


def row(model):
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        built = hvexport.build(
            model, bundle, untrained=True, targets="tensorrt", precision=PRECISIONS
        )
        sizes = [(bundle / item.files[1]).stat().st_size / 1e6 for item in built.manifest.kept]
    cells = [model, *(f"{size:.0f}" for size in sizes)]
    print(*cells, file=sys.stderr)
    return cells


if __name__ == "__main__":
    models = [name for name in sys.argv[1:] if name != "--int8"]
    models = models or [*CATALOG, "timm:swin_tiny_patch4_window7_224"]
    print(
        markdown(["model", *(f"{name} engine MB" for name in PRECISIONS)], list(map(row, models)))
    )
