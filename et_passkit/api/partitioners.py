"""Run passes from partitioner code: a mixin, a wrapper, and a drop-in for ExecuTorch's lowering."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

from executorch.exir import EdgeCompileConfig
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from et_passkit.api.plan import Plan, plan, schedule_of
from et_passkit.contracts.errors import PasskitError, warn
from et_passkit.contracts.spec import CORE
from et_passkit.data.calls import Call
from et_passkit.engine.process import contained
from et_passkit.lowering.lowered import Lowered
from et_passkit.lowering.partitioning import hooks_paused, paused
from et_passkit.lowering.pipeline import run_pipeline
from et_passkit.lowering.report import Report
from et_passkit.lowering.request import Request
from et_passkit.lowering.toolchains import as_pass_list, toolchain_of
from et_passkit.lowering.unit import Method, Unit
from et_passkit.planning.schedule import Schedule
from et_passkit.planning.targets import UnclaimedPartitionerError
from et_passkit.running.seams import seams_open


class PassesMixin:
    """Makes a vendor's partitioner run the pre-quant passes before decomposition.

    List it before ``Partitioner``. ``partition`` may not change the graph, so edge passes run in
    `to_edge_transform_and_lower`, or in the backend through `Plan.preprocess`.

    Attributes:
        passkit_target: A target name. Without one, a plugin must claim the class.
    """

    passkit_target: ClassVar[str | None] = None

    @functools.cached_property
    def passkit_plan(self) -> Plan:
        """The plan that this partitioner runs. Assign to it for other options."""
        return plan(self)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        if not paused.get():
            exported_program = self.passkit_plan.pre_quant(exported_program)
        return super().transform_for_pre_decomposition(exported_program)  # type: ignore[misc]


class _Forwarding(Partitioner):
    def __init__(self, partitioner: Partitioner) -> None:
        self.__wrapped__ = partitioner

    @property
    def spec(self) -> Any:
        return getattr(self.__wrapped__, "spec", {})

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return self.__wrapped__.partition(exported_program)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> Any:
        return self.__wrapped__.ops_to_not_decompose(ep)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        with hooks_paused():
            return self.__wrapped__.transform_for_pre_decomposition(exported_program)


class WithPasses(PassesMixin, _Forwarding):
    """A stock partitioner that behaves as if it had `PassesMixin`. Options are those of `plan`."""

    def __init__(self, partitioner: Partitioner, **plan_options: Any) -> None:
        super().__init__(partitioner)
        self.passkit_plan = plan(partitioner, **plan_options)
        self._hook_was_called = False

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        self._hook_was_called = True
        return super().transform_for_pre_decomposition(exported_program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if not self._hook_was_called:
            warn(
                "to_backend gives a partitioner no chance to run passes. Use "
                "et_passkit.to_edge_transform_and_lower, or plan.transform(edge) first."
            )
        return super().partition(exported_program)


def own_plan(partitioner: object) -> Plan | None:
    return partitioner.passkit_plan if isinstance(partitioner, PassesMixin) else None


def as_plan(target: Any, options: dict[str, Any]) -> Plan:
    if not isinstance(target, Plan):
        return (not options and own_plan(target)) or plan(target, **options)
    if options:
        raise PasskitError(f"The target is a Plan already. Give {', '.join(options)} to plan().")
    return target


def open_seams(plan: Plan) -> AbstractContextManager[Any]:
    """In it, the vendor's backend runs a plan's passes at its seams, whoever calls that backend."""
    return seams_open(schedule := schedule_of(plan), toolchain_of(schedule))


@contained
def to_edge_transform_and_lower(
    programs: ExportedProgram | Mapping[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: Sequence[Partitioner] | Mapping[str, Sequence[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> Lowered:
    """ExecuTorch's function of this name, with the passes that belong to the partitioners.

    Each method gets the plans of its own partitioners, in their order, and the vendors' own steps
    that `lower` takes. ``transform_passes`` run before the edge passes, except that a vendor's own
    among them, and those behind it, run after. Wrap a partitioner in `WithPasses` for options.
    """
    named = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    partitioners = {name: tuple(_for_method(partitioner, name) or ()) for name in named}
    targets = {id(one): _schedule_for(one) for many in partitioners.values() for one in many}
    whole = Request(
        compile_config=compile_config,
        constant_methods=constant_methods,
        generate_etrecord=generate_etrecord,
        is_drop_in=True,
    )
    requests = {
        name: replace(
            whole,
            targets=tuple(targets[id(one)] for one in own),
            partitioners=own,
            transform_passes=as_pass_list(_for_method(transform_passes, name)),
        )
        for name, own in partitioners.items()
    }
    methods = {n: Method.of(n, p, Call((), {}), validation=False) for n, p in named.items()}
    report = Report(", ".join(dict.fromkeys(one.catalog.name for one in targets.values())))
    unit = Unit(methods, is_named=isinstance(programs, Mapping))
    return run_pipeline(unit, replace(whole, methods=requests), report)


def _schedule_for(partitioner: Partitioner) -> Schedule:
    try:
        return schedule_of(own_plan(partitioner) or plan(partitioner))
    except UnclaimedPartitionerError:
        return schedule_of(plan(CORE))


def _for_method(setting: Any, method: str) -> Any:
    return setting.get(method) if isinstance(setting, Mapping) else setting
