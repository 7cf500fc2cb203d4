"""The one interface through which reports, progress bars and reproducers see passes."""

from __future__ import annotations

from et_passkit.contracts.errors import PassError
from et_passkit.contracts.step import Step
from et_passkit.reporting.records import PassRecord


class Observer:
    """Override what you need. Each `before_pass` is followed by one of the other two."""

    def before_pass(self, step: Step) -> None:
        """A pass is about to run."""

    def after_pass(self, record: PassRecord) -> None:
        """The pass ran, and nothing was found wrong."""

    def pass_failed(self, record: PassRecord, error: PassError) -> None:
        """The pass crashed or failed verification. It is about to be raised or rolled back."""
