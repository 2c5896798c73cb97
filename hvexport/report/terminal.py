"""Tables and progress bars drawn with rich, for the build machine's terminal."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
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
        self._overall: Progress | None = None

    def message(self, text: str) -> None:
        if self.stream.isatty():
            self._console.print(Text(printable(text)), soft_wrap=True)
        else:
            super().message(text)

    def begin_stage(self, title: str, done: float) -> None:
        """The bar appears after the first stage, in which downloads may draw bars of their own."""
        if not self._console.is_interactive or not self.stream.isatty():
            super().begin_stage(title, done)
            return
        self.stages_began = self.stages_began or time.monotonic()
        self.message(title)
        if self._overall is None and done:
            detail = Column(no_wrap=True, ratio=1)
            self._overall = self._progress(
                *(BarColumn(20), TaskProgressColumn(), TimeElapsedColumn()),
                TextColumn("{task.description}", markup=False, table_column=detail),
                refresh_per_second=1,  # drawing competes with the benchmarks for the CPU
            )
            self._overall.expand = True
            self._overall.add_task("", total=1)
            self._overall.tasks[0].start_time = self.stages_began
            self._overall.start()
        self._update(completed=done, description="")

    def detail(self, text: str) -> None:
        if self._overall is None:
            super().detail(text)
        self._update(description=printable(one_line(text)))

    def advance(self, done: float) -> None:
        self._update(completed=done)

    def end_stages(self) -> None:
        super().end_stages()
        if self._overall is not None:
            self._overall.stop()
            self._overall = None

    def _update(self, completed: float | None = None, description: str | None = None) -> None:
        if self._overall is not None:
            task = self._overall.task_ids[0]
            self._overall.update(task, completed=completed, description=description)

    def track(self, items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
        if self._overall is not None:
            for number, item in enumerate(items, 1):
                self.detail(f"{description}: {number}" + f"/{total}" * bool(total))
                yield item
            return
        if not self.stream.isatty() or self._bars is not None:
            yield from items if self._bars else super().track(items, description, total)
            return
        label = TextColumn("{task.description}", markup=False)
        self._bars = self._progress(label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        try:
            with self._bars as bars:
                yield from bars.track(items, total, description=printable(description))
        finally:
            self._bars = None

    def _progress(self, *columns: ProgressColumn, refresh_per_second: int = 10) -> Progress:
        return Progress(
            *columns,
            console=self._console,
            refresh_per_second=refresh_per_second,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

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
