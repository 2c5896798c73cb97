"""Builds TensorRT engines in FP32, FP16 and INT8 for every reference model and Swin-T, untrained.

python benchmarks/engines.py [MODEL...]
"""

import sys
import tempfile
from pathlib import Path

from cases import markdown

import hvexport
from hvexport.zoo.catalog import CATALOG

PRECISIONS = ("fp32", "fp16", "int8")


def row(model):
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder, "bundle")
        built = hvexport.build(
            model, bundle, untrained=True, target="tensorrt", precision=PRECISIONS
        )
        sizes = [(bundle / item.files[1]).stat().st_size / 1e6 for item in built.manifest.kept]
    cells = [model, *(f"{size:.0f}" for size in sizes)]
    print(*cells, file=sys.stderr)
    return cells


if __name__ == "__main__":
    models = sys.argv[1:] or [*CATALOG, "timm:swin_tiny_patch4_window7_224"]
    print(
        markdown(["model", *(f"{name} engine MB" for name in PRECISIONS)], list(map(row, models)))
    )
