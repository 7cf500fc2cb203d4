"""Hold back what passes report, until it is known which try of the quantizer is kept."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

from et_passkit.contracts.errors import PassError
from et_passkit.contracts.step import Step
from et_passkit.planning.schedule import Schedule
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.records import PassRecord, Remark, Verdict


@dataclass
class _Try(Observer):
    """The records by pass name, and the errors of those that failed."""

    records: dict[str, PassRecord] = field(default_factory=dict)
    errors: dict[str, PassError] = field(default_factory=dict)

    def after_pass(self, record: PassRecord) -> None:
        self.records[record.name] = record

    def pass_failed(self, record: PassRecord, error: PassError) -> None:
        self.records[record.name], self.errors[record.name] = record, error


class Recording:
    """When it ends, the schedule's observers hear of the latest try, and of every remedy."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._tries = schedule, list[_Try]()
        self._remedies = {step.name: step for step in schedule.steps if step.spec.remedy}

    def restarted(self) -> Schedule:
        """The schedule for another try."""
        self._tries.append(_Try())
        return self._schedule.with_settings(observers=(self._tries[-1],))

    @property
    def has_remedied(self) -> bool:
        return bool(self._changes())

    def keep(self, figures: str) -> None:
        for record in self._changes():
            detail = "; ".join(filter(None, (record.verdict.detail, figures)))
            self._tries[-1].after_pass(
                replace(record, verdict=replace(record.verdict, detail=detail))
            )

    def undo(self, reason: str) -> None:
        """Go back to the try before, and say why each remedy that had changed something is out."""
        changes, tried = self._changes(), self._tries.pop()
        self._tries[-1].errors |= tried.errors
        for name in self._remedies.keys() & tried.records.keys():
            self._tries[-1].after_pass(tried.records[name])
        for record in changes:
            remark = Remark("the outputs", "quantization", f"left as it was: {reason}")
            idle = replace(_idle(self._remedies[record.name]), seconds=record.seconds)
            self._tries[-1].after_pass(replace(idle, remarks=(remark,)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        latest = self._tries[-1]
        for step in (step for step in self._schedule.steps if step.spec.calibrated):
            is_untried = step.spec.remedy and kind is None
            if record := latest.records.get(step.name, _idle(step) if is_untried else None):
                for observer in self._schedule.settings.observers:
                    observer.before_pass(step)
                    if error := latest.errors.get(step.name):
                        observer.pass_failed(record, error)
                    else:
                        observer.after_pass(record)

    def _changes(self) -> list[PassRecord]:
        records = self._tries[-1].records.values()
        return [record for record in records if record.name in self._remedies and record.changed]


def _idle(step: Step) -> PassRecord:
    return PassRecord(step.name, step.owner, step.stage, "program", Verdict("unchanged"))
