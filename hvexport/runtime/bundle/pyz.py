"""Packing the code that a device runs as `bench.pyz`, which Python can both run and import from."""

import io
import zipfile
from pathlib import Path

_DEVICE_PACKAGES = ("runtime", "data")
_MAIN = "from hvexport.runtime.bench.standalone import main\n\nraise SystemExit(main())\n"


def pack_runtime() -> bytes:
    """The same sources always give the same bytes."""
    root = Path(__file__).parents[2]
    found = (path for package in _DEVICE_PACKAGES for path in (root / package).rglob("*"))
    sources = [root / "__init__.py", *sorted(p for p in found if p.suffix in (".py", ".txt"))]
    files = {path.relative_to(root.parent).as_posix(): path.read_bytes() for path in sources}
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in {"__main__.py": _MAIN.encode(), **files}.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()
