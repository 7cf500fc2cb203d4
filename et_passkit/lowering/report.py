"""`Report`: the collected records, and the page that is drawn from them."""

from __future__ import annotations

from dataclasses import dataclass, field

from et_passkit.reporting.report import ReportData


@dataclass
class Report(ReportData):
    """What each pass did, what the result costs, and how accurate it is."""

    methods: dict[str, Report] = field(default_factory=dict)  # type: ignore[assignment]

    def to_html(self, title: str = "") -> str:
        """One self-contained page."""
        from et_passkit.page import render  # Jinja would double the time of a plan.

        return render(self, title)

    def to_header(self, name: str = "model") -> str:
        """A C header for the program that `to_executorch` made. ``name`` begins each macro."""
        from et_passkit.page.header import header

        return header(self, name)
