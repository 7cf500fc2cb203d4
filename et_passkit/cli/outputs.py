"""The files that ``et-passkit lower`` writes."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from et_passkit import PasskitError, Report
from et_passkit.reporting.files import is_same_file, require_ours, require_replaceable

if TYPE_CHECKING:
    from et_passkit.lowering.lowered import Lowered


@dataclass(frozen=True)
class Outputs:
    pte: Path
    report: Path | None
    header: Path | None
    plan: Path | None
    bundle: Path | None
    etrecord: Path | None
    firmware: Path | None

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, astuple(self)))

    def check(self, inputs: Iterable[Path | None]) -> None:
        """None may replace an input, or another output."""
        taken = list(filter(None, inputs))
        if self.firmware:
            require_ours(self.firmware, ["CMakeLists.txt"])
        for path in self.paths:
            if path is not self.firmware:
                require_replaceable(path)
            if any(is_same_file(path, other) for other in taken):
                raise PasskitError(
                    f"{path} would be overwritten while in use. Choose another name."
                )
            taken.append(path)

    def contents(self, edge: Lowered, title: str) -> dict[Path, bytes]:
        """All but the plan."""
        built, report = edge.to_executorch(), edge.report
        files = {self.pte: built.buffer, **self.of_report(report, title)}
        if self.header:
            files[self.header] = report.to_header(self.header.stem).encode()
        if self.bundle:
            files[self.bundle] = _bundled(edge, built)
        if self.firmware:
            from et_passkit.firmware.folder import firmware_files

            sources = firmware_files(edge, built.buffer, self.pte.stem)
            require_ours(self.firmware, sources)
            files |= {self.firmware / name: content for name, content in sources.items()}
        if self.etrecord:
            with tempfile.TemporaryDirectory() as folder:
                built.get_etrecord().save(file := Path(folder, "etrecord.bin"))
                files[self.etrecord] = file.read_bytes()
        return files

    def of_report(self, report: Report, title: str) -> dict[Path, bytes]:
        if self.report is None:
            return {}
        text = report.to_json() if self.report.suffix.lower() == ".json" else report.to_html(title)
        return {self.report: text.encode(errors="replace")}


def _bundled(edge: Lowered, built: Any) -> bytes:
    """The program with each method's example, and what the simulator makes of that."""
    from executorch.devtools import BundledProgram
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.serialize import (
        serialize_from_bundled_program_to_flatbuffer,
    )

    from et_passkit.firmware.rehearsal import Rehearsal
    from et_passkit.lowering.lowered import history_of

    takes = [Rehearsal(edge).call(method) for method in history_of(edge).unit.methods.values()]
    suites = [MethodTestSuite(t.method, [MethodTestCase(t.inputs, t.outputs)]) for t in takes]
    return serialize_from_bundled_program_to_flatbuffer(BundledProgram(built, suites))
