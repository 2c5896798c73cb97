"""Draw the README's speed chart from the tables under "Speed" in docs/benchmarks.md.

python benchmarks/chart.py
"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
TITLE = "Speed-up over the fastest stock file within the same accuracy budget"
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_WIDTH, _HEIGHT, _MARGIN, _TOP, _BOTTOM = 820, 300, 20, 80, 270


def speedups(page: str) -> dict[str, dict[str, float]]:
    """By series and then by model. A series is a table's Runtime column, or else its heading.

    Only the first table under each heading counts, since later ones are for other CPUs or cases.
    """
    found: dict[str, dict[str, float]] = {}
    section = re.split(r"^## ", page.partition("\n## Speed\n")[2], flags=re.MULTILINE)[0]
    for part in re.split(r"^### ", section, flags=re.MULTILINE):
        table = re.search(r"(^\|.*\n)+", part, re.MULTILINE)
        lines = [line.strip("| ").split(" | ") for line in (table[0] if table else "").splitlines()]
        for row in (dict(zip(lines[0], line, strict=False)) for line in lines[2:]):
            if "Model" in row and (value := re.search(r"[\d.]+(?=x)", row.get("Speed-up", ""))):
                heading = part.partition("\n")[0].removeprefix("The ").removesuffix(" target")
                series = found.setdefault(row.get("Runtime", heading).replace("`", ""), {})
                series.setdefault(row["Model"], float(value[0]))
    return found


def chart(series: dict[str, dict[str, float]]) -> str:
    """A group of bars for each model that every series has."""
    first, *others = series.values()
    models = [model for model in first if all(model in own for own in others)]
    unit = (_BOTTOM - _TOP) / max(own[model] for own in series.values() for model in models)
    group = (_WIDTH - 3 * _MARGIN) / len(models)
    bar = group / (len(series) + 1)

    def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'

    def box(x: float, y: float, width: float, height: float, colour: str) -> str:
        size = f'width="{width:.0f}" height="{height:.0f}"'
        return f'<rect x="{x:.0f}" y="{y:.0f}" {size} fill="{colour}"/>'

    shapes = [box(0, 0, _WIDTH, _HEIGHT, "#fff"), text(_MARGIN, 24, TITLE, 'font-weight="bold"')]
    shapes += [box(_MARGIN, _BOTTOM - unit, _WIDTH - 3 * _MARGIN, 1, "#888")]
    shapes += [text(_WIDTH - _MARGIN, _BOTTOM - unit + 4, "1x")]
    legend = _MARGIN
    for number, ((name, own), colour) in enumerate(zip(series.items(), _COLOURS, strict=False)):
        shapes += [box(legend, 36, 11, 11, colour), text(legend + 16, 46, name, 'font-size="12"')]
        legend += 36 + 7 * len(name)
        for place, model in enumerate(models):
            left, height = _MARGIN + place * group + (number + 0.5) * bar, round(own[model] * unit)
            shapes.append(box(left + 1, _BOTTOM - height, bar - 2, height, colour))
            shapes.append(text(left + bar / 2, _BOTTOM - height - 5, f"{own[model]:.1f}x"))
    shapes += [text(_MARGIN + (n + 0.5) * group, _BOTTOM + 18, m) for n, m in enumerate(models)]
    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    font = 'font-family="sans-serif" font-size="13" fill="#222"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font} role="img">'
    return "\n".join([start, f"<title>{TITLE}</title>", *shapes, "</svg>", ""])


def pages() -> dict[Path, str]:
    page = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    return {DOCS / "speed.svg": chart(speedups(page))}


if __name__ == "__main__":
    for path, content in pages().items():
        path.write_text(content, encoding="utf-8")
