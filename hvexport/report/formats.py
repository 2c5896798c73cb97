"""A report as HTML, Markdown or CSV. Each format escapes names, labels and paths."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

import hvexport
from hvexport.report import charts
from hvexport.report.content import Section
from hvexport.runtime.records import to_json
from hvexport.runtime.table import Row, table_of
from hvexport.runtime.text import printable


def as_html(sections: Sequence[Section]) -> str:
    return _render("report.html.j2", sections, autoescape=True)


def as_markdown(sections: Sequence[Section]) -> str:
    return _render("report.md.j2", sections, finalize=markdown_text)


def as_csv(sections: Sequence[Section]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["source", "bundle", "command", "machine", *to_json(Row("", "", ""))])
    for section in sections:
        for run in section.runs:
            start = [section.manifest.title, str(section.folder), run.command, run.place]
            writer.writerows(
                map(_escape_formula, [*start, *to_json(row).values()]) for row in run.rows
            )
    return text.getvalue()


FORMATS: dict[str, Callable[[Sequence[Section]], str]] = {
    "html": as_html,
    "md": as_markdown,
    "csv": as_csv,
}


def markdown_text(value: object) -> str:
    """Escapes `value` to one line that Markdown shows literally, even in a table cell."""
    text = printable(" ".join(str(value).split()))
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", text)


def _escape_formula(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula, and may split one at a semicolon."""
    if not isinstance(value, str):
        return value
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", printable(value).replace("\n", " "))


def _render(
    template: str,
    sections: Sequence[Section],
    autoescape: bool = False,
    finalize: Callable[[object], str] | None = None,
) -> str:
    environment = Environment(
        loader=PackageLoader("hvexport.report"),
        autoescape=autoescape,
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"table_of": table_of, "charts": charts, "version": hvexport.__version__}
    return environment.get_template(template).render(sections=sections)
