"""``et-passkit lower``"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import et_passkit
from et_passkit import AccuracyError, Observer, PasskitError, PasskitWarning, Report
from et_passkit.api.plan import pipeline_of
from et_passkit.cli.models import check_model, files_read, load_model, model_file
from et_passkit.cli.terminal import Say, working
from et_passkit.contracts.spec import AUTO, FLOAT, INT8, canonical
from et_passkit.contracts.step import Step
from et_passkit.planning.presets import preset_name, presets_of
from et_passkit.reporting.files import is_same_file, require_replaceable, staged
from et_passkit.reporting.records import PassRecord
from et_passkit.reporting.report import accuracy_text, remark_lines


@dataclass(frozen=True)
class Job:
    model: str
    target: str
    output: Path
    report: Path | None
    quantizer: str | None
    overrides: dict[str, str]
    calibration: Path | None
    validation: Path | None
    min_sqnr: float | None
    tune: bool
    sram_limit: float | None
    compare: bool
    plan_options: dict[str, Any]

    def run(self, verbose: bool) -> None:
        self._check()
        with working(verbose) as say:
            program, report, trials = self._lower(say)
            with ExitStack() as together:
                for path, content in self._files(program, report).items():
                    together.enter_context(staged(path)).write_bytes(content)
        busy = replace(report, passes=[record for record in report.passes if not record.is_idle])
        details = str(busy) if busy.passes else accuracy_text(report)
        print(*filter(None, (trials, details, _summary(report))), sep="\n\n")
        print(f"Wrote {' and '.join(map(str, self._outputs))}")

    def _check(self) -> None:
        """Everything that can be found wrong without torch."""
        catalog = pipeline_of(et_passkit.plan(self.target, **self.plan_options)).catalog
        catalog.require_toolchain()
        if self.quantizer is not None:
            preset_name(self.quantizer, catalog, also=[AUTO])
        for preset in self.overrides.values():
            preset_name(preset, catalog)
        if self.quantizer == AUTO and self.min_sqnr is None:
            raise PasskitError("--quantizer auto needs a budget. Add one, such as --min-sqnr 20.")
        check_model(self.model)
        for purpose, data in self._data.items():
            if not data.is_file():
                raise PasskitError(f"The {purpose} data {data} is no file. Check the path.")
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise PasskitError(f"--min-sqnr is {self.min_sqnr}. Give decibels, such as 20.")
        for path in self._outputs:
            require_replaceable(path)
        reproducers = self.plan_options["reproducers"]
        self._require_kept([model_file(self.model), *self._data.values(), reproducers])

    @property
    def _needs_calibration(self) -> bool:
        presets = presets_of(pipeline_of(et_passkit.plan(self.target)).catalog)
        names = map(canonical, [self.quantizer or FLOAT, *self.overrides.values()])
        return any(name in presets and presets[name].quantizes for name in names)

    @property
    def _data(self) -> dict[str, Path]:
        files = {"calibration": self.calibration, "validation": self.validation}
        return {purpose: path for purpose, path in files.items() if path}

    @property
    def _outputs(self) -> list[Path]:
        return [self.output, self.report] if self.report else [self.output]

    def _require_kept(self, inputs: Iterable[Path | None]) -> None:
        taken = list(filter(None, inputs))
        for path in self._outputs:
            if any(is_same_file(path, other) for other in taken):
                raise PasskitError(
                    f"{path} would be overwritten while in use. Choose another name."
                )
            taken.append(path)

    def _lower(self, say: Say) -> tuple[bytes, Report, str]:
        from et_passkit.api.lowering import lowered
        from et_passkit.cli.calibration import load_calibration

        say("Loading the model")
        with files_read() as sources:
            program = load_model(self.model)
        self._require_kept(sources)
        options: dict[str, Any] = {"quantizer": self.quantizer, "overrides": self.overrides}
        options |= {key: load_calibration(path, program, key) for key, path in self._data.items()}
        if self._needs_calibration and not self.calibration:
            warnings.warn(
                "Without --calibration, ranges come from the example input alone, and "
                "accuracy may be poor.",
                PasskitWarning,
                stacklevel=2,
            )
        stock, trials, chosen = None, "", self.plan_options
        is_auto = self.quantizer == AUTO
        once = options | {"quantizer": INT8} if is_auto else options  # Stock has no search.
        if self.tune:
            tuning = et_passkit.tune(
                *(program, None, self.target),
                sram_limit_kib=self.sram_limit,
                min_sqnr_db=None if is_auto else self.min_sqnr,
                progress=lambda label, done, total: say(f"Trying {label}", done, total),
                **once | self.plan_options,
            )
            stock, trials = tuning.stock.cost, str(tuning)
            chosen = chosen | {"only": tuning.best.passes, "enable": ()}
        elif self.compare:
            say("Lowering with no passes")
            bare = et_passkit.plan(self.target, only=[])
            lowered(program, None, bare, estimates=True, explains=False, progress=say, **once)
            stock = bare.report.cost
        plan = et_passkit.plan(self.target, **chosen, observers=[_Narrator(say)])
        plan.report.stock_cost = stock
        options |= {"min_sqnr_db": self.min_sqnr, "progress": say}
        try:
            edge = et_passkit.measure(program, None, plan, **options)[0]
        except AccuracyError as error:
            if self.report is None:
                raise
            with staged(self.report) as draft:  # It shows where the accuracy went.
                draft.write_bytes(self._files(b"", plan.report)[self.report])
            raise AccuracyError(f"{error} See {self.report}.", error.sqnr_db) from error
        say("Serialising")
        return edge.to_executorch().buffer, plan.report, trials

    def _files(self, program: bytes, report: Report) -> dict[Path, bytes]:
        if self.report is None:
            return {self.output: program}
        as_json = self.report.suffix.lower() == ".json"
        text = report.to_json() if as_json else report.to_html(Path(self.model).name)
        return {self.output: program, self.report: text.encode(errors="replace")}


class _Narrator(Observer):
    def __init__(self, say: Say) -> None:
        self._say = say

    def before_pass(self, step: Step) -> None:
        self._say(f"Running {step.name}")

    def after_pass(self, record: PassRecord) -> None:
        self._say("Converting to edge" if record.stage == "pre_quant" else "Compiling")


def _summary(report: Report) -> str:
    result = f"{report.accuracy.sqnr_db:.1f} dB" if report.accuracy else "not measured"
    lines = [
        f"{report.target}: {report.rewrites} rewrites, {report.verdict}; the result is {result}",
        f"ours:  {report.cost}",
    ]
    ours, stock = report.cost, report.stock_cost
    if ours and stock:
        lines.append(f"stock: {stock}")
        if ours.estimate and stock.estimate:
            ratio = ours.estimate / stock.estimate
            lines.append(f"{ratio:.2f} of stock's {ours.unit}, by the vendor's estimate")
    return "\n".join([*lines, *remark_lines("backend", report.on_cpu)])
