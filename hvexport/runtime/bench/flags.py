"""Help texts, defaults and parsing that `hvexport` and `bench.pyz` share."""

from collections.abc import Iterable

from hvexport.runtime.backends.registry import BACKENDS
from hvexport.runtime.errors import InputError

DEFAULT_SECONDS = 2.0
MAX_BATCH = 1024
SERVE = "--serve"

BENCH = "Check and time a bundle's candidates, and name the fastest that passes."
TARGET_LIST = f"One of {', '.join(BACKENDS)}; may be repeated. Default: all that run here."
THREAD_LIST = "Thread counts, such as 1,2,4. Default: all cores."
BATCH_LIST = "Batch sizes, for a bundle with a dynamic batch. The first decides the ranking."
DEVICE = "OpenVINO's device: CPU, GPU or NPU."
PROVIDER = "ONNX Runtime's provider, such as CPU or CUDA."
SECONDS = "Time spent on each candidate, at each thread count and batch size."
SELECT = "Select the fastest candidate that passes, and save its engine in the bundle."
PROFILE = "Show where the time goes, by PyTorch module."
TRUST = "Run the bundle's machine code even if someone else built it."
RESULTS = "The JSON file to write. Default: one in the bundle's results folder."
JSON = "Print the result as JSON, and nothing else."
QUIET = "Show no progress."


def numbers(texts: Iterable[str]) -> list[int]:
    """The values of an option that may be repeated, or be a comma-separated list."""
    parts = [part for text in texts for part in text.split(",")]
    try:
        return [int(part) for part in parts]
    except ValueError as error:
        raise InputError(f"{','.join(parts)!r} is not a list of numbers, such as 1,2,4") from error
