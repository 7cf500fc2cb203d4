"""``et-passkit lower``"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import et_passkit
from et_passkit import AccuracyError, Observer, PasskitError, Plan, Report
from et_passkit.api.plan import loaded_of, stock_of, targets_of
from et_passkit.api.saving import plan_text
from et_passkit.cli.models import (
    check_model,
    files_read,
    has_loader,
    load_model,
    model_file,
    weight_files,
)
from et_passkit.cli.outputs import Outputs
from et_passkit.cli.terminal import Say, working
from et_passkit.contracts.errors import warn
from et_passkit.contracts.spec import AUTO, INT8, canonical
from et_passkit.contracts.step import Step
from et_passkit.lowering.request import Request
from et_passkit.planning.saved import of_method
from et_passkit.planning.target_options import options_of
from et_passkit.reporting.files import write_together
from et_passkit.reporting.records import PassRecord
from et_passkit.reporting.report import remark_lines, result_text

if TYPE_CHECKING:
    from et_passkit.api.tasks import Task


@dataclass(frozen=True)
class Command:
    """Of `plan`'s options, a saved plan has the ``choices`` and not the ``settings``.

    Attributes:
        data: For calibration and for validation, each ``[METHOD=]PATH``.
    """

    model: str
    model_options: dict[str, Any]
    targets: list[str]
    plan_file: Path | None
    outputs: Outputs
    request: Request
    data: dict[str, list[str]]
    validates: bool
    feedback: dict[int, int] | None
    reader: str | None
    reader_options: dict[str, Any]
    tune: bool
    sram_limit: float | None
    compare: bool
    choices: dict[str, Any]
    settings: dict[str, Any]

    def run(self, verbose: bool) -> None:
        with working(verbose, narrates=self.tune or self.request.quantizer == AUTO) as say:
            report, notes, ending = self._lower(say)
        busy = replace(report, passes=[record for record in report.passes if not record.is_idle])
        details = str(busy) if busy.passes else result_text(report)
        print(*filter(None, (*notes, details, _summary(report))), sep="\n\n")
        print(ending)

    def _lower(self, say: Say) -> tuple[Report, list[str], str]:
        """Write the files. Also gives what there is to say before the report, and after it."""
        plan = self._checked_plan()
        from et_passkit.api.lowering import fulfil
        from et_passkit.api.tasks import read
        from et_passkit.lowering.capturing import Source

        say("Loading the model")
        with files_read() as sources:
            is_loaded = has_loader(self.model, targets_of(plan)[0].catalog.parts)
            source, constants = (Source(self.model), None) if is_loaded else load_model(self.model)
            data = {
                key: _paths(key, given, source.model) for key, given in self.data.items() if given
            }
            source = replace(
                source,
                feedback=self.feedback,
                model_options=self.model_options,
                **data,
                **({} if self.validates else {"validation": False}),
            )
            request = replace(self.request, constant_methods=constants)
            task = read(plan, source, request, self.reader, self.reader_options)
        self.outputs.check(sources)
        task, stock, trials = self._beside_stock(task, say)
        first, *others = targets_of(plan := task.plan)
        request = task.request.changed(targets=(first.observed_by(_Narrator(say)), *others))
        plan.report.stock_cost, plan.report.stock_profile = stock.cost, stock.profile
        title, notes = Path(self.model).name, ["\n".join(task.unit.notes), trials]
        try:
            edge = fulfil(replace(task, request=request), say)
        except AccuracyError as error:
            if self.outputs.report:  # It shows where the accuracy went.
                write_together(self.outputs.of_report(plan.report, title))
                error.args = (f"{error} See {self.outputs.report}.",)
            has_limit = any(request.of(name).has_limits for name in task.unit.methods)
            if has_limit or not self.compare:
                raise
            warn(str(error))
            return plan.report, notes, f"Did not write {self.outputs.pte}: the result is wrong."
        for name, own in stock.methods.items():
            edge.report.methods[name].stock_profile = own.profile
        say("Serialising")
        files = self.outputs.contents(edge, title)
        if path := self.outputs.plan:
            files[path] = plan_text(plan, path).encode()
        write_together(files)
        return edge.report, notes, f"Wrote {', '.join(map(str, self.outputs.paths))}"

    def _checked_plan(self) -> Plan:
        """Everything that can be found wrong without torch."""
        has_judge = self.data["validation"] or self.request.has_limits
        if not self.validates and (has_judge or self.request.metrics):
            raise PasskitError(
                "--no-validation measures nothing. Leave it out to use --validation, "
                "--min-sqnr, --limit or --metric."
            )
        if self.plan_file:
            self._require_undecided(plan := et_passkit.load_plan(self.plan_file, **self.settings))
        elif self.targets:
            plan = et_passkit.plan(self.targets, **self.choices | self.settings)
            replace(self.request, targets=targets_of(plan)).checked()
        else:
            raise PasskitError("There is no target. Give one, such as -t xnnpack, or --plan FILE.")
        catalog = targets_of(plan)[0].catalog
        for preset in (self.request.overrides or {}).values():
            catalog.parts.preset_name(preset)
        if not has_loader(self.model, catalog.parts):
            check_model(self.model)
        data = [of_method(text)[1] for given in self.data.values() for text in given]
        if missing := next((path for path in data if not path.exists()), None):
            raise PasskitError(f"The data {missing} is no file or folder. Check the path.")
        files = {o.name for o in options_of(catalog.target).values() if o.kind is Path}
        board = [Path(path) for name, path in plan.context.options.items() if name in files]
        kept = [model_file(self.model), *data, *board, self.settings["reproducers"]]
        kept += weight_files(self.model)
        self.outputs.check(kept + [self.plan_file] * (self.plan_file != self.outputs.plan))
        return plan

    def _require_undecided(self, plan: Plan) -> None:
        """Beside a saved plan, only the data and what measures the result may be given anew."""
        saved, request = loaded_of(plan), self.request
        assert saved is not None
        targets = list(map(canonical, self.targets))
        disagrees = {
            "--target": targets and targets != [saved.target, *saved.fallbacks],
            "--quantizer": request.quantizer not in (None, canonical(saved.quantizer or "")),
            "--tune": self.tune,
            "--override": request.overrides,
            "--quantized-io": request.quantized_io and not saved.quantized_io,
            "--camera": request.camera and not saved.camera,
        } | {f"--{key.replace('target_options', 'option')}": v for key, v in self.choices.items()}
        if flag := next((flag for flag, is_given in disagrees.items() if is_given), None):
            raise PasskitError(
                f"The plan {self.plan_file} decides {flag}. Leave that out, or edit the plan."
            )

    def _beside_stock(self, task: Task, say: Say) -> tuple[Task, Report, str]:
        """The task with the plan to lower with, stock's report, and `tune`'s table."""
        from et_passkit.api.tuning import tuned
        from et_passkit.lowering.pipeline import run_pipeline

        once = task.request.changed(generate_etrecord=False)
        if any(request.quantizer == AUTO for request in once.methods.values()):  # Stock has none.
            once = once.changed(quantizer=INT8, mix=None, min_sqnr_db=None, limits=None)
        if self.tune:
            tuning = tuned(
                *(replace(task, request=once), self.sram_limit),
                lambda label, done, total: say(f"Trying {label}", done, total),
            )
            stock = Report(cost=tuning.stock.cost, profile=tuning.plan.report.stock_profile)
            return replace(task, plan=tuning.plan), stock, str(tuning)
        if not self.compare:
            return task, Report(), ""
        say("Lowering with no passes")
        once = once.changed(targets=stock_of(task.plan))
        return task, run_pipeline(task.unit, once, Report(), say).report, ""


def _paths(purpose: str, given: Sequence[str], model: Any) -> Any:
    """As `lower` takes them for this model."""
    names = list(model) if isinstance(model, dict) else ["forward"]
    paths: dict[str, list[Path]] = {}
    for name, path in map(of_method, given):
        if name not in names and (name or len(names) > 1):
            raise PasskitError(
                f"The model's methods are {', '.join(names)}. Say which takes {path}, as in "
                f"--{purpose} {names[0]}=PATH."
            )
        paths.setdefault(name or names[0], []).append(path)
    return paths if isinstance(model, dict) else paths["forward"]


class _Narrator(Observer):
    def __init__(self, say: Say) -> None:
        self._say = say

    def before_pass(self, step: Step) -> None:
        self._say(f"Running {step.name}")

    def after_pass(self, record: PassRecord) -> None:
        self._say("Converting to edge" if record.stage == "pre_quant" else "Compiling")


def _summary(report: Report) -> str:
    result = f"{report.accuracy.sqnr_db:.1f} dB" if report.accuracy else "not measured"
    rewrites = f"{report.rewrites} rewrite{'s' * (report.rewrites != 1)}"
    lines = [
        f"{report.target}: {rewrites}, {report.verdict}; the result is {result}",
        f"ours:  {report.cost}",
    ]
    ours, stock = report.cost, report.stock_cost
    if ours and stock:
        lines.append(f"stock: {stock}")
        if ours.estimate and stock.estimate:
            ratio = ours.estimate / stock.estimate
            how = "as timed" if ours.is_timed else "by the vendor's estimate"
            lines.append(f"{ratio:.2f} of stock's {ours.unit}, {how}")
    lines.append(f"needs: {report.firmware}")
    return "\n".join([*lines, *remark_lines("backend", report.on_cpu)])
