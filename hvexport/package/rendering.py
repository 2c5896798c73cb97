"""The templates, and the filters that keep users' text from becoming code."""

import shlex
from collections.abc import Mapping
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hvexport.report.formats import markdown_text


def quoted(text: object) -> str:
    """A string literal that is valid in both C++ and protobuf's text format."""
    encoded = str(text).encode(errors="backslashreplace")
    plain = (chr(b) if 32 <= b < 127 and chr(b) not in '"\\?' else f"\\{b:03o}" for b in encoded)
    return f'"{"".join(plain)}"'


def shell_word(text: str) -> str:
    """One word of a command in a Markdown code block, which a line break could end."""
    return shlex.quote(" ".join(text.splitlines()))


def render(template: str, values: Mapping[str, Any]) -> str:
    return _environment().get_template(f"{template}.j2").render(values)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hvexport.package"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"quoted": quoted, "text": markdown_text, "shell": shell_word}
    return environment
