"""Packing this package as `bench.pyz`, which Python can both run and import from."""

import io
import zipfile
from pathlib import Path

_MAIN = "from hvexport.runtime.standalone import main\n\nraise SystemExit(main())\n"


def pack_runtime() -> bytes:
    """The same sources always give the same bytes."""
    runtime = Path(__file__).parent
    sources = [runtime.parent / "__init__.py", *sorted(runtime.rglob("*.py"))]
    sources += sorted(runtime.glob("*.txt"))
    files = {path.relative_to(runtime.parents[1]).as_posix(): path.read_bytes() for path in sources}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in {"__main__.py": _MAIN.encode(), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
