"""A command's numbered stages, and how much of the whole is done."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from logging import INFO
from typing import Self

from hvexport.runtime.progress import current_display, log


@dataclass(frozen=True)
class Stage:
    title: str
    weight: float
    """Its usual duration, relative to that of the other stages."""


class Stages:
    """Within `with`, whatever is logged or tracked shows as the detail of the current stage."""

    def __init__(self, *stages: Stage) -> None:
        self._stages, self._display = stages, current_display()
        self._current = stages[0]

    def __enter__(self) -> Self:
        self.begin(self._stages[0])
        return self

    def __exit__(self, *_: object) -> None:
        self._display.end_stages()

    def begin(self, stage: Stage) -> None:
        self._current = stage
        self._show(stage.title)

    def skip(self, *stages: Stage) -> None:
        for stage in stages:
            self._current = stage
            self._show(f"{stage.title}: not needed")

    def steps[Item](self, items: Sequence[Item], describe: Callable[[Item], str]) -> Iterator[Item]:
        """Yields the items of the current stage, and advances it with each."""
        for number, item in enumerate(items):
            self._display.advance(self._done(number / len(items)))
            log.info("%s", describe(item))
            yield item

    def _show(self, title: str) -> None:
        if log.isEnabledFor(INFO):
            number = self._stages.index(self._current) + 1
            self._display.begin_stage(f"[{number}/{len(self._stages)}] {title}", self._done(0))

    def _done(self, share: float) -> float:
        weights = [stage.weight for stage in self._stages]
        earlier = sum(weights[: self._stages.index(self._current)])
        return (earlier + share * self._current.weight) / sum(weights)
