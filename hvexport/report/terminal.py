"""Tables and progress bars drawn with rich, for the build machine's terminal."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column, Table
from rich.text import Text

from hvexport.runtime.progress import Display, Item
from hvexport.runtime.text import Part, TextTable, one_line, printable

_MIN_LAST_COLUMN_WIDTH = 20


class RichDisplay(Display):
    """A stream that is not a terminal, such as a pipe or a CI log, still gets plain text."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(file=self.stream)
        self._bars: Progress | None = None

    def message(self, text: str) -> None:
        if self.stream.isatty():
            self._console.print(Text(printable(text)), soft_wrap=True)
        else:
            super().message(text)

    def track(self, items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
        if not self.stream.isatty() or self._bars is not None:
            yield from items if self._bars else super().track(items, description, total)
            return
        label = TextColumn("{task.description}", markup=False)
        self._bars = Progress(
            *(label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        try:
            with self._bars as bars:
                yield from bars.track(items, total, description=printable(description))
        finally:
            self._bars = None

    def show(self, parts: Sequence[Part]) -> None:
        if not sys.stdout.isatty():
            super().show(parts)
            return
        console = Console(file=sys.stdout)
        for part in parts:
            if isinstance(part, TextTable):
                console.print(_rich_table(part, console.width), crop=False)
            else:
                super().show([part])


def _rich_table(table: TextTable, room: int) -> Table:
    """Only the last column wraps. If that is not enough, the table overflows and cuts no number."""
    columns = [
        Column(Text(heading), justify="right" if numeric else "left", no_wrap=numeric)
        for heading, numeric in zip(table.headings, table.numeric, strict=True)
    ]
    drawn = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
    )
    rows = [[printable(one_line(cell)) for cell in row] for row in table.body]
    for row, highlighted in zip_longest(rows, table.highlighted):
        drawn.add_row(*map(Text, row), style="bold green" if highlighted else None)
    widths = [max(map(len, column)) + 2 for column in zip(table.headings, *rows, strict=True)]
    for column in columns[:-1]:
        column.no_wrap = True
    if sum(widths) > room:
        drawn.width = max(room, sum(widths[:-1]) + min(widths[-1], _MIN_LAST_COLUMN_WIDTH))
    return drawn
