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
_INDENT = " " * len("[1/8] ")
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


class Display(logging.Handler):
    """Shows messages, progress and results as plain text, since a device does not have rich."""

    def __init__(self) -> None:
        super().__init__()
        self.stream = sys.stderr  # saved, since tracing redirects stderr to silence PyTorch
        self.stages_began: float | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            self.message(f"warning: {record.getMessage()}")
        elif self.stages_began is None:
            self.message(record.getMessage())
        else:
            self.detail(record.getMessage())

    def begin_stage(self, title: str, done: float) -> None:
        """`done` is the share of the whole command that came before this stage."""
        if self.stages_began is None:
            self.stages_began = time.monotonic()
        seconds = time.monotonic() - self.stages_began
        self.message(title + f" ({done:.0%} done after {seconds:.0f} s)" * (done > 0))

    def detail(self, text: str) -> None:
        """What the current stage is doing."""
        self.message(_INDENT + text)

    def advance(self, done: float) -> None:
        """Progress within a stage, which only a bar can show."""

    def end_stages(self) -> None:
        self.stages_began = None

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
                line += f"/{total}" if total else ""
                if total and self.stages_began is None:  # a stage's part says nothing of the whole
                    line += f", {max(total / done - 1, 0) * (now - start):.0f} s left"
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


class _LogDisplay(Display):
    """For a caller of the API, whose own logging handlers show the messages."""

    def message(self, text: str) -> None:
        log.info("%s", text)


def current_display() -> Display:
    displays = (handler for handler in log.handlers if isinstance(handler, Display))
    return next(displays, None) or _LogDisplay()


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yields `items`, and shows how many are done."""
    if not log.isEnabledFor(logging.INFO):
        return iter(items)
    if total is None and isinstance(items, Sized):
        total = len(items)
    return current_display().track(items, description, total)
