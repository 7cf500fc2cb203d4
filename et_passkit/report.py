"""The report: an object, a terminal table, versioned JSON and a page."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from et_passkit.errors import PassError, PasskitError
from et_passkit.observer import Observer
from et_passkit.records import Cost, Hunk, Location, NodeView, PassRecord, Remark, Verdict
from et_passkit.tables import format_table

FORMAT = "et-passkit report"
VERSION = 1
_REMARKS_SHOWN = 5


@dataclass
class Report(Observer):
    """What each pass did. ``cost`` and ``stock_cost`` are set where they were measured."""

    target: str = ""
    passes: list[PassRecord] = field(default_factory=list)
    cost: Cost | None = None
    stock_cost: Cost | None = None

    def after_pass(self, record: PassRecord) -> None:
        self.passes.append(record)

    def pass_failed(self, record: PassRecord, error: PassError) -> None:
        self.passes.append(record)

    @property
    def rewrites(self) -> int:
        return sum(record.rewrites for record in self.passes if record.changed)

    @property
    def verdict(self) -> str:
        """The worst verdict of any pass."""
        seen = {record.verdict.status for record in self.passes}
        worst_first = ("failed", "rolled back", "unchecked", "verified")
        return next((status for status in worst_first if status in seen), "unchanged")

    def __str__(self) -> str:
        header = ("stage", "pass", "owner", "ms", "rewrites", "operators", "verdict")
        lines = [format_table(header, map(_row, self.passes))]
        for record in self.passes:
            if record.verdict.status not in ("verified", "unchanged"):
                lines.append(f"{record.name}: {record.verdict.status}: {record.verdict.detail}")
            remarks = list(dict.fromkeys(map(str, record.remarks)))
            lines += [f"{record.name}: {remark}" for remark in remarks[:_REMARKS_SHOWN]]
            if len(remarks) > _REMARKS_SHOWN:
                lines.append(f"{record.name}: and {len(remarks) - _REMARKS_SHOWN} more remarks")
        return "\n".join(lines)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Report:
        data = read_versioned(text, FORMAT, VERSION)
        try:
            costs = (data[key] and Cost(**data[key]) for key in ("cost", "stock_cost"))
            return cls(data["target"], [_record(record) for record in data["passes"]], *costs)
        except (KeyError, TypeError) as error:
            raise PasskitError(f"The report is damaged ({error!r}). Write it again.") from error

    def to_html(self, title: str = "") -> str:
        """One self-contained page."""
        from et_passkit.page import render

        return render(self, title)


def read_versioned(text: str | bytes, kind: str, newest: int) -> dict[str, Any]:
    """Parse one of our JSON formats, and refuse other files and later versions."""
    try:
        data = json.loads(text)
    except ValueError as error:
        raise PasskitError(f"This is not an {kind}: it is not JSON ({error}).") from error
    if not isinstance(data, dict) or data.get("format") != kind:
        raise PasskitError(f'This is not an {kind}: it lacks "format": "{kind}".')
    if data.get("version") not in range(1, newest + 1):
        raise PasskitError(
            f"This {kind} has version {data.get('version')!r}, and this release reads up to "
            f"{newest}. Upgrade et-passkit."
        )
    return data


def _row(record: PassRecord) -> tuple[object, ...]:
    operators = [f"+{count} {name}" for name, count in record.added.items()]
    operators += [f"-{count} {name}" for name, count in record.removed.items()]
    return (
        record.stage if record.scope == "program" else f"{record.stage} (delegate)",
        record.name,
        record.owner,
        f"{record.seconds * 1000:.1f}",
        record.rewrites,
        " ".join(operators),
        record.verdict.status,
    )


def _record(data: Mapping[str, Any]) -> PassRecord:
    def located(item: Mapping[str, Any]) -> Location | None:
        return item["location"] and Location(**item["location"])

    def nodes(items: list[Any]) -> tuple[NodeView, ...]:
        return tuple(NodeView(**item | {"inputs": tuple(item["inputs"])}) for item in items)

    nested = {
        "verdict": Verdict(**data["verdict"]),
        "hunks": tuple(
            Hunk(nodes(h["before"]), nodes(h["after"]), located(h)) for h in data["hunks"]
        ),
        "remarks": tuple(Remark(**r | {"location": located(r)}) for r in data["remarks"]),
    }
    return PassRecord(**{**data, **nested})
