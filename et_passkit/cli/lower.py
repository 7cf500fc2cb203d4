"""``et-passkit lower``"""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import et_passkit
from et_passkit import AccuracyError, Observer, PasskitError, PasskitWarning, Plan, Report
from et_passkit.api.plan import extras_of, pipeline_of
from et_passkit.api.saving import plan_text, relative
from et_passkit.cli.data import Data, Source
from et_passkit.cli.models import Model, check_model, files_read, load_model, model_file
from et_passkit.cli.outputs import Outputs, write
from et_passkit.cli.terminal import Say, working
from et_passkit.contracts.spec import AUTO, FLOAT, INT8, canonical
from et_passkit.contracts.step import Step
from et_passkit.planning.presets import preset_name, presets_of
from et_passkit.planning.saved import SavedData, SavedPlan
from et_passkit.planning.target_options import options_of
from et_passkit.reporting.records import PassRecord
from et_passkit.reporting.report import remark_lines, result_text


@dataclass(frozen=True)
class Job:
    """Of `plan`'s options, a saved plan has the ``choices`` and not the ``settings``."""

    model: str
    targets: list[str]
    plan_file: Path | None
    outputs: Outputs
    data: Data
    quantizer: str | None
    overrides: dict[str, str]
    quantized_io: bool
    min_sqnr: float | None
    tune: bool
    sram_limit: float | None
    compare: bool
    choices: dict[str, Any]
    settings: dict[str, Any]

    def run(self, verbose: bool) -> None:
        job = self._as_saved(self.plan_file) if self.plan_file else self
        with working(verbose, narrates=self.tune or self.quantizer == AUTO) as say:
            report, notes = job.lower(say)
        busy = replace(report, passes=[record for record in report.passes if not record.is_idle])
        details = str(busy) if busy.passes else result_text(report)
        print(*filter(None, (*notes, details, _summary(report))), sep="\n\n")
        print(f"Wrote {' and '.join(map(str, self.outputs.paths))}")

    def lower(self, say: Say) -> tuple[Report, list[str]]:
        """Write the files. Also gives what there is to say before the report."""
        plan = self._checked_plan(say)
        say("Loading the model")
        with files_read() as sources:
            model = load_model(self.model)
            options, notes = self.data.load(model)
        self.outputs.check(sources)
        options |= {"quantizer": self.quantizer, "overrides": self.overrides}
        options |= {"quantized_io": self.quantized_io, "constant_methods": model.constant_methods}
        if self._needs_calibration(plan):
            warnings.warn(
                "Without --calibration, ranges come from the example input alone, and "
                "accuracy may be poor.",
                PasskitWarning,
                stacklevel=2,
            )
        plan, stock, trials = self._beside_stock(plan, model, options, say)
        options |= {"min_sqnr_db": self.min_sqnr, "generate_etrecord": bool(self.outputs.etrecord)}
        title = Path(self.model).name
        try:
            edge, _ = et_passkit.measure(
                model.each(model.methods), None, plan, progress=say, **options
            )
        except AccuracyError as error:
            if self.outputs.report is None:
                raise
            write(self.outputs.of_report(plan.report, title))  # It shows where the accuracy went.
            raise AccuracyError(f"{error} See {self.outputs.report}.", error.sqnr_db) from error
        for name, own in stock.methods.items():
            plan.report.methods[name].stock_profile = own.profile
        say("Serialising")
        files = self.outputs.contents(edge, model, plan.report, title)
        if path := self.outputs.plan:
            files[path] = plan_text(plan, path, _saved_data(self.data, path)).encode()
        write(files)
        return plan.report, ["\n".join(notes), trials]

    def _as_saved(self, file: Path) -> Job:
        """Only the data may be given anew."""
        flags: dict[str, object] = {
            "--target": self.targets,
            "--quantizer": self.quantizer,
            "--tune": self.tune,
        }
        flags |= {"--override": self.overrides, "--quantized-io": self.quantized_io}
        flags |= {
            f"--{key.replace('target_options', 'option')}": v for key, v in self.choices.items()
        }
        saved = SavedPlan.read(file)
        quantizer = saved.quantizer and canonical(saved.quantizer)
        agreed = {
            "--target": list(map(canonical, self.targets)) == [saved.target, *saved.fallbacks],
            "--quantizer": self.quantizer == quantizer,
            "--quantized-io": saved.quantized_io,
        }
        if given := [flag for flag, item in flags.items() if item and not agreed.get(flag)]:
            raise PasskitError(
                f"The plan {file} decides {given[0]}. Leave that out, or edit the plan."
            )
        data, sources = self.data, map(Source.parse, saved.data.calibration)
        calibration = data.calibration or [replace(s, path=file.parent / s.path) for s in sources]
        scaling = data.mean or saved.data.mean, data.std or saved.data.std
        return replace(
            self,
            data=Data(calibration, data.validation, *scaling, not (data.mean or data.std)),
            quantizer=quantizer,
            overrides=saved.overrides,
            quantized_io=saved.quantized_io,
        )

    def _checked_plan(self, say: Say) -> Plan:
        """Everything that can be found wrong without torch."""
        if not (self.targets or self.plan_file):
            raise PasskitError("There is no target. Give one, such as -t xnnpack, or --plan FILE.")
        plan = self._plan(say)
        catalog = pipeline_of(plan).catalog
        for one in (plan, *extras_of(plan).fallbacks):
            pipeline_of(one).catalog.require_toolchain()
        if self.quantizer is not None:
            preset_name(self.quantizer, catalog, also=[AUTO])
        for preset in self.overrides.values():
            preset_name(preset, catalog)
        if self.quantizer == AUTO and self.min_sqnr is None and not self.plan_file:
            raise PasskitError("--quantizer auto needs a budget. Add one, such as --min-sqnr 20.")
        check_model(self.model)
        self.data.check()
        if self.min_sqnr is not None and not math.isfinite(self.min_sqnr):
            raise PasskitError(f"--min-sqnr is {self.min_sqnr}. Give decibels, such as 20.")
        data = [source.path for sources in self.data.sources.values() for source in sources]
        files = (
            option.name for option in options_of(catalog.target).values() if option.kind is Path
        )
        board = [Path(plan.context.options[name]) for name in files if name in plan.context.options]
        kept = [model_file(self.model), *data, *board, self.settings["reproducers"]]
        self.outputs.check(kept + [self.plan_file] * (self.plan_file != self.outputs.plan))
        return plan

    def _plan(self, say: Say, **changes: Any) -> Plan:
        settings: dict[str, Any] = self.settings | {"observers": [_Narrator(say)]}
        if self.plan_file:
            return et_passkit.load_plan(self.plan_file, **settings)
        return et_passkit.plan(self.targets, **self.choices | settings | changes)

    def _needs_calibration(self, plan: Plan) -> bool:
        presets = presets_of(pipeline_of(plan).catalog)
        names = map(canonical, [self.quantizer or FLOAT, *self.overrides.values()])
        quantizes = any(name in presets and presets[name].quantizes for name in names)
        return quantizes and not self.data.calibration

    def _beside_stock(
        self, plan: Plan, model: Model, options: dict[str, Any], say: Say
    ) -> tuple[Plan, Report, str]:
        """The plan to lower with, which knows stock's cost; stock's report; and `tune`'s table."""
        from et_passkit.api.lowering import lowered

        is_auto, program = self.quantizer == AUTO, model.each(model.methods)
        once = options | {"quantizer": INT8} if is_auto else options  # Stock has no search.
        if self.tune:
            tuning = et_passkit.tune(
                *(program, None, self.targets),
                sram_limit_kib=self.sram_limit,
                min_sqnr_db=None if is_auto else self.min_sqnr,
                progress=lambda label, done, total: say(f"Trying {label}", done, total),
                **once | self.choices | self.settings,
            )
            plan = self._plan(say, only=tuning.best.passes, enable=())
            plan.report.stock_cost = tuning.stock.cost
            plan.report.stock_profile = tuning.plan.report.stock_profile
            return plan, Report(), str(tuning)
        if not self.compare:
            return plan, Report(), ""
        say("Lowering with no passes")
        targets = [one.target for one in (plan, *extras_of(plan).fallbacks)]
        bare = et_passkit.plan(targets, target_options=plan.context.options, only=[])
        lowered(program, None, bare, estimates=True, explains=False, progress=say, **once)
        plan.report.stock_cost, plan.report.stock_profile = bare.report.cost, bare.report.profile
        return plan, bare.report, ""


def _saved_data(data: Data, plan: Path) -> SavedData:
    folder = plan.resolve().parent
    paths = ((s.method and f"{s.method}=") + relative(s.path, folder) for s in data.calibration)
    return SavedData(tuple(paths), tuple(data.mean), tuple(data.std))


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
    lines.append(f"needs: {report.firmware}")
    return "\n".join([*lines, *remark_lines("backend", report.on_cpu)])
