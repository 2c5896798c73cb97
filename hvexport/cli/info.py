"""The informational commands: `list` and `doctor`."""

import hvexport
from hvexport.runtime.console import Outcome
from hvexport.runtime.text import TextTable
from hvexport.zoo.catalog import CATALOG


def list_models() -> Outcome:
    """List the reference models."""
    models = [
        {
            "name": entry.name,
            "family": entry.family,
            "size": entry.size,
            "parameters": entry.parameters,
            "published_top1": entry.published_top1,
            "pretrained": entry.url is not None,
        }
        for entry in CATALOG.values()
    ]
    headings = ["model", "size", "parameters", "published top-1", "--pretrained"]
    rows = [
        [
            entry.name,
            str(entry.size),
            f"{entry.parameters / 1e6:.1f} M",
            f"{entry.published_top1}%" if entry.published_top1 else "-",
            "yes" if entry.url else "no",
        ]
        for entry in CATALOG.values()
    ]
    others = "MODEL may also be timm:NAME, hf:NAME, FILE.py:FACTORY, MODULE:FACTORY or FILE.onnx."
    return Outcome(
        models, [TextTable(headings, rows, [False, True, True, True, False]), "", others]
    )


def doctor() -> Outcome:
    """Say which back ends, devices and precisions work here."""
    diagnosis = hvexport.doctor()
    return Outcome(diagnosis, diagnosis.parts())
