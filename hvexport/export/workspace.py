"""A hidden folder beside a destination, in which its next version is written."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hvexport.runtime.progress import log

ASIDE = "old"
"""The subfolder that holds the previous version during a swap."""
_SUFFIX = ".hvexport-staging"


@contextmanager
def workspace(destination: Path) -> Iterator[Path]:
    """Waits for any other writer of `destination`, and removes folders left by killed runs."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    for stale in destination.parent.glob(f".*{_SUFFIX}"):
        owner = stale.with_name(stale.name[1 : -len(_SUFFIX)])
        with suppress(Timeout, OSError), _exclusive(owner, wait=False):
            _clear(owner)
    with _exclusive(destination, wait=True):
        _clear(destination)
        try:
            _folder(destination).mkdir()
            yield _folder(destination)
        finally:
            _clear(destination)


def _folder(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{_SUFFIX}")


@contextmanager
def _exclusive(destination: Path, wait: bool) -> Iterator[None]:
    path = destination.with_name(f".{destination.name}.hvexport-lock")
    lock = FileLock(path)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        if not wait:
            raise
        log.info("waiting for another build of %s", destination)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # filelock lets a waiter notice that the file has gone
            path.unlink()
        lock.release()


def _clear(destination: Path) -> None:
    work = _folder(destination)
    if (work / ASIDE).exists() and not destination.exists():  # a swap was interrupted
        (work / ASIDE).rename(destination)
    shutil.rmtree(work, ignore_errors=True)
