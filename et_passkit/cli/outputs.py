"""The files that ``et-passkit lower`` writes."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import et_passkit
from et_passkit import PasskitError, Report
from et_passkit.reporting.files import is_same_file, require_replaceable, staged

if TYPE_CHECKING:
    from et_passkit.lowering.lowered import Lowered
    from et_passkit.lowering.unit import Unit


@dataclass(frozen=True)
class Outputs:
    pte: Path
    report: Path | None
    header: Path | None
    plan: Path | None
    bundle: Path | None
    etrecord: Path | None

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, astuple(self)))

    def check(self, inputs: Iterable[Path | None]) -> None:
        """None may replace an input, or another output."""
        taken = list(filter(None, inputs))
        for path in self.paths:
            require_replaceable(path)
            if any(is_same_file(path, other) for other in taken):
                raise PasskitError(
                    f"{path} would be overwritten while in use. Choose another name."
                )
            taken.append(path)

    def contents(self, edge: Lowered, unit: Unit, title: str) -> dict[Path, bytes]:
        """All but the plan."""
        built, report = edge.to_executorch(), edge.report
        files = {self.pte: built.buffer, **self.of_report(report, title)}
        if self.header:
            files[self.header] = report.to_header(self.header.stem).encode()
        if self.bundle:
            files[self.bundle] = _bundled(edge, built, unit)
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


def write(files: Mapping[Path, bytes]) -> None:
    with ExitStack() as together:
        for path, content in files.items():
            together.enter_context(staged(path)).write_bytes(content)


def _bundled(edge: Lowered, built: Any, unit: Unit) -> bytes:
    """The program with each method's example, and what the simulator makes of that."""
    from executorch.devtools import BundledProgram
    from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
    from executorch.devtools.bundled_program.serialize import (
        serialize_from_bundled_program_to_flatbuffer,
    )

    from et_passkit.lowering.lowered import report_of
    from et_passkit.quantization.integer_io import as_codes, as_stored

    suites = []
    for name, method in unit.methods.items():
        io = report_of(edge, method).io
        assert io is not None
        inputs = method.inputs or []
        with et_passkit.simulator(edge, name) as simulator:
            outputs = simulator.run(inputs)[1]
        sides = (inputs, io.inputs), (outputs, io.outputs)
        case = MethodTestCase(*(as_stored(as_codes(items, ports), ports) for items, ports in sides))
        suites.append(MethodTestSuite(name, [case]))
    return serialize_from_bundled_program_to_flatbuffer(BundledProgram(built, suites))
