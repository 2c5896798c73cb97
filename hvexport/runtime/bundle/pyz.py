"""Packing the code that a device runs as `bench.pyz`, which Python can both run and import from."""

import io
import zipfile
from pathlib import Path

from hvexport.runtime import OLDEST_PYTHON, PYTHON_TOO_OLD
from hvexport.runtime.errors import InputError

_DEVICE_PACKAGES = ("runtime", "data")
_HINT = ": run bench.pyz with a newer one, or name that with --python if you use --ssh\n"
# Even Python 2 must be able to parse this.
_MAIN = f"""\
import sys

if sys.version_info < {OLDEST_PYTHON}:
    sys.stderr.write("error: {PYTHON_TOO_OLD}" + sys.version.split()[0] + {_HINT!r})
    sys.exit({InputError.exit_status})

from hvexport.runtime.bench.standalone import main

sys.exit(main())
"""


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
