"""The report as data: an observer that collects records, a table, and versioned JSON."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from et_passkit.contracts.errors import PassError
from et_passkit.reporting.accuracy import Accuracy
from et_passkit.reporting.deployment import IO, Firmware, ProfileRow, profile_text
from et_passkit.reporting.formats import Format
from et_passkit.reporting.observer import Observer
from et_passkit.reporting.quantization import Quantization
from et_passkit.reporting.records import Cost, PassRecord, Remark
from et_passkit.reporting.tables import format_table

_FORMAT = Format("et-passkit report", 3)
_REMARKS_SHOWN = 5  # For each pass, so that a table stays on one screen. The JSON has them all.


@dataclass
class ReportData(Observer):
    """What each pass did, and for a lowering, what was measured of its result.

    Attributes:
        unmeasured: Why there is no ``accuracy``, if a lowering had a reason.
        on_cpu: Each operator that no delegate took, with the backend's reason.
        state_kernels: The CPU's calls in each run that only carry state, counted by operator.
        quantization: What was chosen, if the quantizer was named.
        profile: Where the vendor's estimate goes, the largest part first.
        firmware: Set once the result has been serialised with `to_executorch`.
        methods: For several methods, each one's own report, without the passes. The other fields
            then hold the sum of their costs and the worst accuracy.
    """

    target: str = ""
    passes: list[PassRecord] = field(default_factory=list)
    cost: Cost | None = None
    stock_cost: Cost | None = None
    accuracy: Accuracy | None = None
    unmeasured: str = ""
    on_cpu: list[Remark] = field(default_factory=list)
    quantization: Quantization | None = None
    target_options: dict[str, Any] = field(default_factory=dict)
    io: IO | None = None
    profile: list[ProfileRow] = field(default_factory=list)
    stock_profile: list[ProfileRow] = field(default_factory=list)
    firmware: Firmware | None = None
    methods: dict[str, ReportData] = field(default_factory=dict)
    state_kernels: dict[str, int] = field(default_factory=dict)

    def after_pass(self, record: PassRecord) -> None:
        self.passes.append(record)

    def pass_failed(self, record: PassRecord, error: PassError) -> None:
        self.passes.append(record)

    @property
    def rewrites(self) -> int:
        """Those of the plan's own passes."""
        return sum(r.rewrites for r in self.passes if r.changed and not r.is_audited)

    @property
    def verdict(self) -> str:
        """The worst verdict of any pass. What the lowered program computes is in `accuracy`."""
        seen = {record.verdict.status for record in self.passes}
        worst_first = ("failed", "rolled back", "unchecked", "verified")
        return next((status for status in worst_first if status in seen), "unchanged")

    def __str__(self) -> str:
        header = ("stage", "pass", "owner", "ms", "rewrites", "operators", "verdict")
        lines = [format_table(header, map(_row, self.passes))]
        for record in self.passes:
            if record.verdict.status not in ("verified", "unchanged"):
                lines.append(f"{record.name}: {record.verdict.status}: {record.verdict.detail}")
            elif record.caveat:
                lines.append(f"{record.name}: {record.caveat}: {record.verdict.detail}")
            lines += remark_lines(record.name, record.remarks)
        return "\n".join([*lines, *remark_lines("backend", self.on_cpu), result_text(self)])

    def to_json(self) -> str:
        return _FORMAT.dump(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return _FORMAT.load(text, cls, required=("target", "passes"))


def sum_up(report: ReportData) -> None:
    """For several methods: the sum of their costs, and the worst accuracy."""
    if not (reports := report.methods.values()):
        return
    report.on_cpu = [remark for one in reports for remark in one.on_cpu]
    measured = [one.accuracy for one in reports if one.accuracy]
    report.accuracy = min(measured, key=lambda accuracy: accuracy.sqnr_db, default=None)
    report.unmeasured = next((one.unmeasured for one in reports if one.unmeasured), "")
    costs = [one.cost for one in reports if one.cost]
    estimated = [cost for cost in costs if cost.estimate is not None]
    report.cost = Cost(
        delegates=sum(cost.delegates for cost in costs),
        cpu_operators=sum(cost.cpu_operators for cost in costs),
        estimate=sum(cost.estimate or 0 for cost in estimated) if estimated else None,
        unit=estimated[0].unit if estimated else "",
        sram_kib=max((c.sram_kib for c in costs if c.sram_kib is not None), default=None),
        sqnr_db=report.accuracy.sqnr_db if report.accuracy else None,
        shortfall=sum(cost.shortfall for cost in costs),
    )


def remark_lines(speaker: str, remarks: Iterable[Remark]) -> list[str]:
    texts = list(dict.fromkeys(map(str, remarks)))
    if len(texts) > _REMARKS_SHOWN:
        texts[_REMARKS_SHOWN:] = [f"and {len(texts) - _REMARKS_SHOWN} more remarks"]
    return [f"{speaker}: {text}" for text in texts]


def result_text(report: ReportData) -> str:
    """What came of the latest lowering, apart from its cost."""
    if report.methods:
        return "\n".join(
            "\n".join(filter(None, (f"\nmethod {name}", str(own.cost or ""), result_text(own))))
            for name, own in report.methods.items()
        )
    parts = (
        [profile_text(report.profile, report.cost.unit)] if report.profile and report.cost else []
    )
    parts += [str(report.io)] if report.io and report.io.is_quantized else []
    parts += [state_text(report)] if report.state_kernels else []
    return "\n".join([*parts, _accuracy_text(report)])


def state_text(report: ReportData) -> str:
    counts = report.state_kernels
    each = ", ".join(f"{count} {name}" for name, count in counts.items())
    return f"state costs {sum(counts.values())} CPU kernels a call: {each}"


def _accuracy_text(report: ReportData) -> str:
    reason = report.unmeasured or "the verdicts are of the passes alone"
    text = str(report.accuracy or f"accuracy: not measured ({reason})")
    chosen = report.quantization
    return f"{chosen}\n{text}" if chosen and (chosen.choices or chosen.candidates) else text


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
