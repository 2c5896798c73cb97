"""Writing a report to a file."""

import os
from collections.abc import Sequence
from pathlib import Path

from hvexport.report.content import gather
from hvexport.report.formats import FORMATS
from hvexport.runtime.errors import InputError
from hvexport.runtime.records import write_atomically

_ALIASES = {"htm": "html", "markdown": "md"}
_SIGNATURE = 24  # every report of one format starts with the same bytes, at least this many


def write_report(
    sources: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    format: str | None = None,
    *,
    images: bool = True,
) -> Path:
    """Report on `sources`: bundles, and result files that `bench` wrote elsewhere.

    `format` is html, md or csv; by default the extension of `output` says which. An existing
    file is replaced only if it is an earlier report, or empty. Without `images`, an HTML report
    leaves out the validation images on which INT8 differs most.
    """
    kind = (format or (Path(output).suffix[1:] if output else "html")).lower()
    kind = _ALIASES.get(kind, kind)
    if kind not in FORMATS:
        raise InputError(
            f"a report is html, md or csv, not {kind!r}: use one as the extension, or give --format"
        )
    path = Path(output or f"report.{kind}")
    sections = gather([sources] if isinstance(sources, str | os.PathLike) else sources, images)
    content = FORMATS[kind](sections).encode(errors="backslashreplace")
    if path.exists():
        with path.open("rb") as existing:
            if existing.read(_SIGNATURE) not in (b"", content[:_SIGNATURE]):
                raise InputError(f"{path} exists and is not a report: remove it, or use another -o")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)
    return path
