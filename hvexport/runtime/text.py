"""Plain text for a terminal."""

from collections.abc import Sequence


def aligned(lines: Sequence[Sequence[str]], numeric: Sequence[bool] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.rjust if right else str.ljust for right in numeric or [False] * len(widths)]
    return "\n".join(
        "  ".join(pads[i](text, widths[i]) for i, text in enumerate(line)).rstrip()
        for line in lines
    )


def printable(text: str) -> str:
    """Names come from users' files, and must not drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
