"""Fetch published weights once, into a cache that several processes can share."""

import logging
import tempfile
from pathlib import Path

import pooch
from filelock import FileLock

from hvexport.runtime.cache import cache_folder
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.sources.checkpoints.reading import Checkpoint, read_checkpoint

_TIMEOUT_SECONDS = 30


def fetch_checkpoint(url: str, sha256: str | None = None) -> Checkpoint:
    """Reads a checkpoint from the cache, which a download enters only if whole and readable.

    A download must match `sha256`, if that is known. The checksum of what arrived is kept beside
    the file, and each later use checks it.
    """
    path = cache_folder() / url.rpartition("/")[2]
    checksum = path.with_name(f"{path.name}.sha256")
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    _download(url, sha256, path, checksum)
        except (OSError, ValueError) as error:  # pooch raises ValueError for a wrong checksum
            raise InputError(
                f"cannot download {url} ({error}): try again, or fetch the file yourself and "
                "give it to --weights"
            ) from error
    damaged = InputError(f"the cached {path} is damaged: delete it, and run again")
    expected = sha256 or (checksum.read_text() if checksum.exists() else None)
    if expected and pooch.file_hash(str(path)) != expected:
        raise damaged
    try:
        return read_checkpoint(path)
    except InputError as error:
        raise damaged from error


def _download(url: str, sha256: str | None, path: Path, checksum: Path) -> None:
    log.info("downloading %s", url)
    pooch.get_logger().setLevel(logging.WARNING)
    downloader = pooch.HTTPDownloader(
        progressbar=log.isEnabledFor(logging.INFO), chunk_size=1 << 20, timeout=_TIMEOUT_SECONDS
    )
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        fetched = Path(pooch.retrieve(url, sha256, path.name, folder, downloader=downloader))
        try:
            read_checkpoint(fetched)
        except InputError as error:
            raise OSError("the download is not a whole checkpoint") from error
        checksum.write_text(pooch.file_hash(str(fetched)))
        fetched.replace(path)
