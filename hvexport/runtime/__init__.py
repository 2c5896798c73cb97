"""All that a device needs. Runs on Python 3.10 and imports neither torch nor onnx."""

import os

# The runtimes read these when they are imported, and every import of ours passes through here.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
