"""The code that runs on a device. It supports Python 3.10 and imports neither torch nor onnx."""

import os

# The runtimes read these on import, and hvexport always imports this package before them.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
