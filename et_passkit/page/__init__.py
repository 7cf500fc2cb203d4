"""A report as one self-contained HTML page."""

from __future__ import annotations

from collections import Counter

import jinja2

from et_passkit.page.error_plot import plot
from et_passkit.page.pictures import draw
from et_passkit.reporting.report import ReportData

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def render(report: ReportData, title: str) -> str:
    # A layer that is used many times gives the same remark from the same line each time.
    remarks = [
        Counter((remark.operator, remark.location, remark.text) for remark in record.remarks)
        for record in report.passes
    ]
    template = _ENVIRONMENT.get_template("report.html")
    return template.render(
        report=report, title=title or "Report", remarks=remarks, draw=draw, plot=plot
    )
