"""How every command behaves, in `hvexport` and in `bench.pyz`: streams, errors, exit status."""

import contextlib
import errno
import logging
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hvexport.runtime.errors import CheckFailed, HvexportError, InputError
from hvexport.runtime.progress import CLEAR_LINE, log
from hvexport.runtime.records import dumps
from hvexport.runtime.text import printable

INTERNAL_ERROR, INTERRUPTED = 3, 130


@dataclass(frozen=True)
class Outcome:
    """What a command returns: `result` for `--json`, `text` for people."""

    result: Any
    text: str
    passed: bool = True
    bad_input: bool = False


def run_command(command: Callable[[], Outcome], as_json: bool, quiet: bool = False) -> int:
    """Run `command`, print its outcome or the cause of its failure, and give the exit status."""
    try:
        with _progress_shown(quiet), _stdout_on_stderr(), _termination_as_interrupt():
            outcome = command()
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("HVEXPORT_DEBUG"):
            traceback.print_exc()
        message, status = _explain(error)
        print(f"error: {printable(message)}", file=sys.stderr)
        if as_json:
            print(dumps({"error": message, "exit_status": status}))
        return status
    text = dumps(outcome.result) if as_json else printable(outcome.text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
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
        place = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = ": free some space, or write to another disk" if full else ""
        return f"{place}{error.strerror}{cure}", InputError.exit_status
    cause = " ".join(str(error).split())[:600]
    hint = "set HVEXPORT_DEBUG=1 for the traceback"
    return f"unexpected {type(error).__name__}: {cause} ({hint})", INTERNAL_ERROR


class _ProgressHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._stream = sys.stderr  # tracing redirects it, to silence PyTorch

    def emit(self, record: logging.LogRecord) -> None:
        start = CLEAR_LINE * self._stream.isatty() + "warning: " * (record.levelno > logging.INFO)
        print(start + printable(record.getMessage()), file=self._stream, flush=True)


@contextlib.contextmanager
def _progress_shown(quiet: bool) -> Iterator[None]:
    handler, level, propagate = _ProgressHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextlib.contextmanager
def _stdout_on_stderr() -> Iterator[None]:
    """Users' models and native libraries print too, and stdout is for the result alone."""
    stdout = sys.stdout
    stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """So that `kill` and a CI time-out clear up as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
