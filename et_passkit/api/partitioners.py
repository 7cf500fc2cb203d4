"""Run passes from partitioner code: a mixin, a wrapper, and a drop-in for ExecuTorch's lowering."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

from executorch import exir
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from et_passkit.accuracy.simulation import remember_toolchains
from et_passkit.api.plan import Plan, pipeline_of, plan
from et_passkit.api.toolchains import as_pass_list, toolchain_for, toolchain_of
from et_passkit.contracts.errors import PasskitError, PasskitWarning
from et_passkit.contracts.spec import CORE, EDGE_STAGES
from et_passkit.planning.catalog import UnclaimedPartitionerError
from et_passkit.running.audit import auditing
from et_passkit.running.seams import seams_open
from et_passkit.running.stages import EdgePasses, our_errors_unwrapped

_paused: ContextVar[bool] = ContextVar("paused", default=False)


@contextmanager
def hooks_paused() -> Iterator[None]:
    """While we drive a lowering ourselves, partitioners must not run the passes a second time."""
    token = _paused.set(True)
    try:
        yield
    finally:
        _paused.reset(token)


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
        if not _paused.get():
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
            warnings.warn(
                "to_backend gives a partitioner no chance to run passes. Use "
                "et_passkit.to_edge_transform_and_lower, or plan.transform(edge) first.",
                PasskitWarning,
                stacklevel=2,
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


def open_seams(plan: Plan) -> AbstractContextManager[None]:
    """In it, the vendor's backend runs a plan's passes at its seams, whoever calls that backend."""
    return seams_open(pipeline_of(plan), toolchain_of(plan))


def to_edge_transform_and_lower(
    programs: ExportedProgram | Mapping[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: Sequence[Partitioner] | Mapping[str, Sequence[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """ExecuTorch's function of this name, with the passes that belong to the partitioners.

    Each method gets the plans of its own partitioners, in their order, and the vendors' own steps
    that `lower` takes. ``transform_passes`` run before the edge passes, except that a vendor's own
    among them, and those behind it, run after. Wrap a partitioner in `WithPasses` for options.
    """
    methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    partitioners = {name: list(_for_method(partitioner, name) or ()) for name in methods}
    vendors = {id(one): _Vendor(one) for many in partitioners.values() for one in many}
    first = next(iter(vendors.values()), None)
    config = compile_config or (first.toolchain.compile_config() if first else EdgeCompileConfig())
    passes = {}
    with ExitStack() as sessions:
        for vendor in vendors.values():
            sessions.enter_context(vendor.toolchain.session())
            sessions.enter_context(auditing(pipeline_of(vendor.plan), vendor.toolchain, None))
            sessions.enter_context(seams_open(pipeline_of(vendor.plan), vendor.toolchain))
            config = vendor.plan.compile_config(config)
        for name, program in methods.items():
            given = as_pass_list(_for_method(transform_passes, name))
            own = [vendors[id(one)] for one in partitioners[name]]
            methods[name], passes[name] = _arranged(program, own, given)
        with hooks_paused(), our_errors_unwrapped():
            edge = exir.to_edge_transform_and_lower(
                methods, passes, partitioners, constant_methods, config, generate_etrecord
            )
    for name, own in partitioners.items():
        remember_toolchains(edge.exported_program(name), [vendors[id(p)].toolchain for p in own])
    return edge


class _Vendor:
    def __init__(self, partitioner: Partitioner) -> None:
        self.plan = _plan_for(partitioner)
        self.partitioner = getattr(partitioner, "__wrapped__", partitioner)
        self.toolchain = toolchain_for(self.plan, self.partitioner)


def _arranged(
    program: ExportedProgram, vendors: list[_Vendor], given: list[Any]
) -> tuple[ExportedProgram, list[Any]]:
    """One method after the steps before ``to_edge``, and its edge passes in order."""
    for vendor in vendors:
        program = vendor.plan.pre_quant(program)
    for vendor in vendors:
        program = vendor.toolchain.prepare(program, vendor.partitioner)
    # A backend's passes may fold q/dq away, or make the very mistake that ours guard against.
    is_theirs = [any(v.toolchain.is_backend_pass(one) for v in vendors) for one in given]
    split = [*is_theirs, True].index(True)
    theirs = given[split:]
    for vendor in vendors:
        theirs = vendor.toolchain.backend_passes(program, vendor.partitioner, theirs)
    ours = [EdgePasses(pipeline_of(v.plan), [stage]) for stage in EDGE_STAGES for v in vendors]
    return program, [*given[:split], *ours, *theirs]


def _plan_for(partitioner: Partitioner) -> Plan:
    try:
        return own_plan(partitioner) or plan(partitioner)
    except UnclaimedPartitionerError:
        return plan(CORE)


def _for_method(setting: Any, method: str) -> Any:
    return setting.get(method) if isinstance(setting, Mapping) else setting
