"""Plain-text tables, for the terminal and for the objects that print themselves."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

_UNLIMITED = 1_000_000  # rich needs a width, and no row is as long as this.


def amount(figure: float) -> str:
    """A cost: a count in full, and milliseconds to three digits or to the microsecond."""
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{round(figure, 3):.3g}"


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None
) -> str:
    """Cells are folded to fit ``width`` columns. Without one, each row is one line."""
    # Imported here, because rich takes longer to import than a plan takes to make.
    from rich.box import Box
    from rich.console import Console
    from rich.table import Column, Table

    # A rule of ASCII hyphens under the header, which every terminal and log file can encode.
    lines = Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
    columns = (Column(title, overflow="fold") for title in header)
    table = Table(*columns, box=lines, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(str, row))
    text = io.StringIO()
    Console(
        file=text,
        width=width or _UNLIMITED,
        color_system=None,
        force_jupyter=False,
        # Users' text stays text.
        markup=False,
        emoji=False,
        highlight=False,
    ).print(table)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))
