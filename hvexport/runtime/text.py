"""Plain text for a terminal."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# CI runners treat as a command any line that starts with `::` or has `##[error]` or `##vso[...]`.
_RUNNER_COMMAND = re.compile(r"^([^\S\n]*:)(?=:)|(#)(?=#\w*\[)", re.MULTILINE)


@dataclass(frozen=True)
class TextTable:
    headings: Sequence[str]
    body: Sequence[Sequence[str]]
    numeric: Sequence[bool]
    """For each column, whether it is aligned to the right."""
    highlighted: Sequence[bool] = ()
    """For each row, whether it stands out where the terminal can show that."""

    def __str__(self) -> str:
        return aligned([self.headings, *self.body], self.numeric)


Part = str | TextTable


class Printable:
    """A result that people read. On a terminal, the CLI draws its tables with rich."""

    def parts(self) -> list[Part]:
        """Its lines and tables, from top to bottom."""
        raise NotImplementedError

    def __str__(self) -> str:
        return as_text(self.parts())


def as_text(parts: Sequence[Part]) -> str:
    return "\n".join(map(str, parts)).rstrip()


def aligned(lines: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> str:
    lines = [list(map(one_line, line)) for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if right else str.ljust for right in numeric or [False] * len(widths)]
    return "\n".join(
        "  ".join(pads[i](text, widths[i]) for i, text in enumerate(line)).rstrip()
        for line in lines
    )


def one_line(text: str) -> str:
    return text.replace("\n", "\\n")


def printable(text: str) -> str:
    """Escapes control characters and CI runner commands, since names come from users' files."""
    visible = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    return _RUNNER_COMMAND.sub(r"\g<0>\\", visible)
