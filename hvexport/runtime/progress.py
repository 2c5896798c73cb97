"""Progress on stderr. Silent unless the `hvexport` logger is at INFO, as it is in commands."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import TypeVar

from hvexport.runtime.text import Part, as_text, printable

Item = TypeVar("Item")

log = logging.getLogger("hvexport")
_CLEAR_LINE = "\r\x1b[K"
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Display(logging.Handler):
    """Shows messages, progress and results as plain text, since a device does not have rich."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = sys.stderr  # saved, since tracing redirects stderr to silence PyTorch

    def emit(self, record: logging.LogRecord) -> None:
        self.message("warning: " * (record.levelno > logging.INFO) + record.getMessage())

    def message(self, text: str) -> None:
        print(_CLEAR_LINE * self.stream.isatty() + printable(text), file=self.stream, flush=True)

    def track(self, items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
        """Updates a counter in place on a terminal. Elsewhere, logs it periodically."""
        terminal = self.stream.isatty()
        start = shown = time.monotonic()
        try:
            for done, item in enumerate(items, 1):
                yield item
                now = time.monotonic()
                if now - shown < (_TERMINAL_SECONDS if terminal else _LOG_SECONDS):
                    continue
                shown, line = now, f"{description}: {done}"
                if total:
                    line += f"/{total}, {max(total / done - 1, 0) * (now - start):.0f} s left"
                if terminal:
                    print(_CLEAR_LINE + line, end="", file=self.stream, flush=True)
                else:
                    log.info(line)
        finally:
            if terminal:
                print(_CLEAR_LINE, end="", file=self.stream, flush=True)

    def show(self, parts: Sequence[Part]) -> None:
        """Prints a command's result on stdout."""
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(as_text(parts)).encode(encoding, "backslashreplace").decode(encoding))

    @contextmanager
    def showing_progress(self, quiet: bool) -> Iterator[None]:
        level, propagate = log.level, log.propagate
        log.addHandler(self)
        log.setLevel(logging.WARNING if quiet else logging.INFO)
        log.propagate = False
        try:
            yield
        finally:
            log.removeHandler(self)
            log.setLevel(level)
            log.propagate = propagate


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`, and shows how many are done."""
    if not log.isEnabledFor(logging.INFO):
        return iter(items)
    if total is None and isinstance(items, Sized):
        total = len(items)
    displays = (handler for handler in log.handlers if isinstance(handler, Display))
    return (next(displays, None) or Display()).track(items, description, total)
