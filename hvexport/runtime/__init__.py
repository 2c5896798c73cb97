"""The code that runs on a device. It supports Python 3.10 and imports neither torch nor onnx."""

import os
import sys

OLDEST_PYTHON = (3, 10)
PYTHON_TOO_OLD = "hvexport needs Python 3.10 or later, and this is "

if sys.version_info < OLDEST_PYTHON:  # an application may import it from `bench.pyz`
    raise ImportError(PYTHON_TOO_OLD + sys.version.split()[0])

# The runtimes read these on import, and hvexport always imports this package before them.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# People set a huge timeout to mean "no limit", but the hub's HTTP client overflows past 24 days.
_LONGEST_TIMEOUT_S = 2_000_000
for _name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if os.environ.get(_name, "").isdecimal():
        os.environ[_name] = str(min(int(os.environ[_name]), _LONGEST_TIMEOUT_S))
