"""Output streams, error messages and exit statuses, shared by `hvexport` and `bench.pyz`."""

import contextlib
import errno
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.progress import Display
from hvexport.runtime.records import dumps
from hvexport.runtime.text import Part, printable

INTERNAL_ERROR, INTERRUPTED = 3, 130


@dataclass(frozen=True)
class Outcome:
    """What a command returns: `result` is printed with `--json`, and `parts` otherwise."""

    result: Any
    parts: Sequence[Part] = ()
    passed: bool = True
    bad_input: bool = False


def run_command(
    command: Callable[[], Outcome],
    as_json: bool,
    quiet: bool = False,
    display: Display | None = None,
) -> int:
    """Run `command`, print its outcome or the cause of its failure, and return the exit status."""
    display = display or Display()
    try:
        with display.showing_progress(quiet), _stdout_on_stderr(), _termination_as_interrupt():
            outcome = command()
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("HVEXPORT_DEBUG"):
            traceback.print_exc()
        message, status = _explain(error)
        print(f"error: {printable(message)}", file=sys.stderr)
        if as_json:
            print(dumps({"error": message, "exit_status": status}))
        return status
    if as_json:
        print(dumps(outcome.result))
    else:
        display.show(outcome.parts)
    failure = InputError if outcome.bad_input else CheckFailed
    return 0 if outcome.passed else failure.exit_status


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, HvexportError):
        return str(error), error.exit_status
    if isinstance(error, KeyboardInterrupt):
        return "interrupted", INTERRUPTED
    if isinstance(error, ModuleNotFoundError):
        return f"{error}: install it with pip", InputError.exit_status
    if isinstance(error, MemoryError):
        return "out of memory: try a smaller size or batch", InputError.exit_status
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        hint = ": free some space, or write to another disk" if full else ""
        return f"{prefix}{error.strerror}{hint}", InputError.exit_status
    cause = " ".join(str(error).split())[:600]
    hint = "set HVEXPORT_DEBUG=1 for the traceback"
    return f"unexpected {type(error).__name__}: {cause} ({hint})", INTERNAL_ERROR


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Keeps stdout for the result, since users' models and native libraries print too."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Treats SIGTERM as Ctrl-C, so that `kill` and a CI timeout also run the clean-up."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
