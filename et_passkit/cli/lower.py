"""``et-passkit lower``"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import et_passkit
from et_passkit import Observer, PasskitError, PasskitWarning, Report
from et_passkit.api.plan import pipeline_of
from et_passkit.cli.models import check_model, files_read, load_model, model_file
from et_passkit.cli.terminal import Say, working
from et_passkit.contracts.step import Step
from et_passkit.reporting.files import is_same_file, require_replaceable, staged
from et_passkit.reporting.records import PassRecord


@dataclass(frozen=True)
class Job:
    model: str
    target: str
    output: Path
    report: Path | None
    int8: bool
    calibration: Path | None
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
        print(*filter(None, (trials, busy.passes and busy, _summary(report))), sep="\n\n")
        print(f"Wrote {' and '.join(map(str, self._outputs))}")

    def _check(self) -> None:
        """Everything that can be found wrong without torch."""
        pipeline_of(et_passkit.plan(self.target, **self.plan_options)).catalog.require_toolchain()
        check_model(self.model)
        if self.calibration and not self.calibration.is_file():
            raise PasskitError(
                f"The calibration data {self.calibration} is no file. Check the path."
            )
        for path in self._outputs:
            require_replaceable(path)
        reproducers = self.plan_options["reproducers"]
        self._require_kept([model_file(self.model), self.calibration, reproducers])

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
        from et_passkit.cli.calibration import load_calibration

        say("Loading the model")
        with files_read() as sources:
            program = load_model(self.model)
        self._require_kept(sources)
        options: dict[str, Any] = {"quantizer": "int8"} if self.int8 else {}
        if self.calibration:
            options["calibration"] = load_calibration(self.calibration, program)
        elif self.int8:
            warnings.warn(
                "Without --calibration, int8 ranges come from the example input alone, and "
                "accuracy may be poor.",
                PasskitWarning,
                stacklevel=2,
            )
        stock, trials, chosen = None, "", self.plan_options
        if self.tune:
            tuning = et_passkit.tune(
                *(program, None, self.target),
                sram_limit_kib=self.sram_limit,
                progress=lambda label, done, total: say(f"Trying {label}", done, total),
                **options | self.plan_options,
            )
            stock, trials = tuning.stock.cost, str(tuning)
            chosen = chosen | {"only": tuning.best.passes, "enable": ()}
        elif self.compare:
            say("Lowering with no passes")
            stock = et_passkit.measure(program, None, self.target, only=[], **options)[1]
        plan = et_passkit.plan(self.target, **chosen, observers=[_Narrator(say)])
        edge = et_passkit.measure(program, None, plan, **options)[0]
        plan.report.stock_cost = stock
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
    lines = [
        f"{report.target}: {report.rewrites} rewrites, {report.verdict}",
        f"ours:  {report.cost}",
    ]
    ours, stock = report.cost, report.stock_cost
    if ours and stock:
        lines.append(f"stock: {stock}")
        if ours.estimate and stock.estimate:
            ratio = ours.estimate / stock.estimate
            lines.append(f"{ratio:.2f} of stock's {ours.unit}, by the vendor's estimate")
    return "\n".join(lines)
