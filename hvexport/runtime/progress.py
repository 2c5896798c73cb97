"""Progress on stderr. Silent unless the `hvexport` logger lets INFO through, as commands do."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

Item = TypeVar("Item")

log = logging.getLogger("hvexport")

CLEAR_LINE = "\r\x1b[K"
_TERMINAL_SECONDS, _LOG_SECONDS = 0.1, 10.0


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, counting them: in place on a terminal, and now and then in a log."""
    if not log.isEnabledFor(logging.INFO):
        yield from items
        return
    if total is None and isinstance(items, Sized):
        total = len(items)
    terminal = sys.stderr.isatty()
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
                print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)
            else:
                log.info(line)
    finally:
        if terminal:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
