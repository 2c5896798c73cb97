"""Reading files that earlier releases wrote.

| Format | Version 2 adds | When version 1 is read |
|---|---|---|
| Bundle | `scores`, `busy`, `batched` | `scores` follows from the outputs' shapes |
| Calibration table | `probe` | Only a gross error can show that the model has changed |
| Baseline | `labels`, and scales in `values` | Neither is compared |
| Bench result | `busy` | It is false |

A field with a default needs no code here.
"""

from typing import Any

from hvexport.runtime.scores import score_candidates


def upgrade_bundle(data: dict[str, Any]) -> dict[str, Any]:
    """`format_version` stays as it is, since the bundle's own `bench.pyz` must still read it."""
    if data["format_version"] > 1:
        return data
    columns = {
        spec["name"]: spec["shape"][1]
        for spec in data["outputs"]
        if spec["dtype"].startswith("float") and len(spec["shape"]) == 2
        if isinstance(spec["shape"][1], int)
    }
    return {"scores": score_candidates(columns, len(data["labels"] or ()))} | data
