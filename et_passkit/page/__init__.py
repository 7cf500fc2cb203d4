"""A report as one self-contained HTML page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

import jinja2

from et_passkit.page.cost_plot import cost_plot
from et_passkit.page.error_plot import plot
from et_passkit.page.pictures import draw
from et_passkit.reporting.deployment import ProfileRow
from et_passkit.reporting.records import Location, Remark
from et_passkit.reporting.report import ReportData, state_text
from et_passkit.reporting.scores import SCORE_COLUMNS
from et_passkit.reporting.tables import amount

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def render(report: ReportData, title: str) -> str:
    template = _ENVIRONMENT.get_template("report.html")
    return template.render(
        report=report,
        title=title or "Report",
        group=_group,
        paired=_paired,
        amount=amount,
        draw=draw,
        plot=plot,
        cost_plot=cost_plot,
        score_columns=SCORE_COLUMNS,
        state_text=state_text,
    )


def _group(remarks: Iterable[Remark]) -> list[tuple[tuple[str, Location | None, str], int]]:
    """A layer that is used many times gives the same remark from the same line each time."""
    return Counter((r.operator, r.location, r.text) for r in remarks).most_common()


def _paired(
    ours: Sequence[ProfileRow], stock: Sequence[ProfileRow]
) -> list[tuple[ProfileRow | None, ProfileRow | None]]:
    """Our rows, and then those of the lines that cost only stock anything."""
    sides = [{(row.location, row.module): row for row in rows} for rows in (ours, stock)]
    return [(sides[0].get(line), sides[1].get(line)) for line in sides[0] | sides[1]]
