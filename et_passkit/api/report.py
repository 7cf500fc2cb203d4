"""`Report`: the collected records, and the page that is drawn from them."""

from __future__ import annotations

from et_passkit.reporting.report import ReportData


class Report(ReportData):
    """What each pass did. ``cost`` and ``stock_cost`` are set where they were measured."""

    def to_html(self, title: str = "") -> str:
        """One self-contained page."""
        from et_passkit.page import render  # Jinja would double the time of a plan.

        return render(self, title)
