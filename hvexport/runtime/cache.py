"""The folder in which hvexport keeps this user's own files."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("HVEXPORT_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvexport"
