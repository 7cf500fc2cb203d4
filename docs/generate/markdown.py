"""Tables, and docstrings as Markdown."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

_SECTION = re.compile(r"(\w+):\n(.*)", re.DOTALL)
_ENTRY = re.compile(r"^    (\S.*?): (.*(?:\n        .*)*)", re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([c.replace("|", "\\|") for c in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


def code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def prose(item: Any) -> Iterator[str]:
    """A docstring's paragraphs. A section such as ``Args:`` becomes a table."""
    text = inspect.cleandoc(item.__doc__ or "")
    if text.startswith(f"{item.__name__}("):  # What a dataclass without one gets.
        return
    for paragraph in text.split("\n\n"):
        if section := _SECTION.fullmatch(paragraph):
            entries = _ENTRY.findall(section[2])
            rows = ((_names(names), " ".join(meaning.split())) for names, meaning in entries)
            yield table((section[1], "Meaning"), rows)
        elif paragraph.startswith((">>> ", "    ")) or "  ->  " in paragraph:
            yield f"```py\n{textwrap.dedent(paragraph).removeprefix('>>> ')}\n```"
        else:
            yield paragraph


def _names(text: str) -> str:
    names = text.split(", ")
    return text if any(" " in name or name.istitle() for name in names) else code(names)
