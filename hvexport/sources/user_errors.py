"""Describing an exception that the user's code raised."""

import traceback
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def describe_error(error: BaseException) -> str:
    """One line: the exception, and the innermost line of the user's code that led to it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<") and not _is_machinery(Path(frame.filename))
    ]
    frames = [frame for frame in frames if not is_library(frame.filename)] or frames
    where = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    message = " ".join(str(error).split())[:300].rstrip(".")
    return f"{type(error).__name__}{': ' * bool(message)}{message}{where}"


@cache
def is_library(filename: str) -> bool:
    """Whether the file was installed, as torchvision's are, and so is not the user's to edit."""
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)


def _is_machinery(path: Path) -> bool:
    torch = find_spec("torch")  # not imported, since `verify --metric` runs without it
    folders = [Path(__file__).parents[1], *((torch and torch.submodule_search_locations) or ())]
    return any(map(path.is_relative_to, folders))
