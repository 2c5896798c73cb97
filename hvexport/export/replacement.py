"""Replacing a folder that hvexport wrote with its next version, and keeping the user's files."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

from hvexport.runtime.errors import InputError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(destination: Path, kind: str) -> None:
    """`kind` is what the folder will hold, such as "bundle"."""
    if destination.is_file():
        raise InputError(f"{destination} is a file, and a {kind} is a folder: choose another -o")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise InputError(
            f"{destination} is in use as a working folder or mount point, and a {kind} is "
            f"replaced whole: name a new folder, such as -o {destination / kind}"
        )


def carry_over_users_files(old: Path, new: Path, our_files: Iterable[str]) -> None:
    """Copies into `new` everything in `old` but `our_files`."""
    if not old.exists():
        return
    ours = {old / name for name in our_files}
    our_folders = {path.parent for path in ours}
    for path in sorted(old.rglob("*")):
        copy = new / path.relative_to(old)
        if path.is_dir() and not path.is_symlink():
            if path not in our_folders:
                copy.mkdir(parents=True, exist_ok=True)
                shutil.copymode(path, copy)
        elif path not in ours:
            if copy.exists():
                raise InputError(f"{path} was not written by hvexport, and is in the way: move it")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy, follow_symlinks=False)
    shutil.copymode(old, new)


def move_into_place(new: Path, destination: Path, aside: Path) -> None:
    """Any old version ends up at `new` or at `aside`, both of which are in a `workspace`."""
    if destination.exists():
        if sys.platform == "linux":
            paths = _AT_FDCWD, os.fsencode(new), _AT_FDCWD, os.fsencode(destination)
            if ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0:
                return
        # No atomic exchange here. If this swap is interrupted, the next `workspace` undoes it.
        destination.rename(aside)
    new.rename(destination)
