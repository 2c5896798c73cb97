"""Fetch published weights once, into a cache that several processes can share."""

import os
import urllib.request
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log, track
from hvexport.zoo.checkpoint import Checkpoint, read_checkpoint

_CHUNK = 1 << 20
_TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    if folder := os.environ.get("HVEXPORT_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hvexport"


def fetch_checkpoint(url: str) -> Checkpoint:
    """Only a whole, readable checkpoint ever appears in the cache under its own name."""
    path = cache_folder() / url.rpartition("/")[2]
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    _download(url, path)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"cannot download {url} ({error}): try again, or fetch the file yourself and "
                "give it to --weights"
            ) from error
    try:
        return read_checkpoint(path)
    except InputError as error:
        raise InputError(f"the cached {path} is damaged: delete it, and run again") from error


def _download(url: str, path: Path) -> None:
    log.info("downloading %s", url)
    partial = path.with_name(f"{path.name}.partial")
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            partial.open("wb") as file,
        ):
            size = int(response.headers.get("Content-Length", 0))
            chunks = iter(lambda: response.read(_CHUNK), b"")
            file.writelines(track(chunks, f"{path.name} (MiB)", total=-(-size // _CHUNK) or None))
            if file.tell() < size:
                raise OSError(f"it was truncated after {file.tell()} of {size} bytes")
        try:
            read_checkpoint(partial)
        except InputError as error:
            raise OSError("what arrived is not a whole checkpoint") from error
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
