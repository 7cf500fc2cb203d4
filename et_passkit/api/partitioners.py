"""Run passes from partitioner code: a mixin, a wrapper, and a drop-in for ExecuTorch's lowering."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar

from executorch import exir
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from et_passkit.api.plan import Plan, pipeline_of, plan
from et_passkit.contracts.errors import PasskitWarning
from et_passkit.contracts.spec import CORE, EDGE_STAGES
from et_passkit.engine import internals
from et_passkit.planning.catalog import UnclaimedPartitionerError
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


def to_edge_transform_and_lower(
    programs: ExportedProgram | Mapping[str, ExportedProgram],
    transform_passes: Any = None,
    partitioner: Sequence[Partitioner] | Mapping[str, Sequence[Partitioner]] | None = None,
    constant_methods: dict[str, Any] | None = None,
    compile_config: EdgeCompileConfig | None = None,
    generate_etrecord: bool = False,
) -> EdgeProgramManager:
    """ExecuTorch's function of this name, with the passes that belong to the partitioners.

    Each method gets the plans of its own partitioners, in their order. ``transform_passes`` run
    before the edge passes, and layout is last. Wrap a partitioner in `WithPasses` for options.
    """
    methods = dict(programs) if isinstance(programs, Mapping) else {"forward": programs}
    partitioners = {name: list(_for_method(partitioner, name) or ()) for name in methods}
    distinct = {id(one): one for many in partitioners.values() for one in many}
    plan_of = {key: _plan_for(one) for key, one in distinct.items()}
    config = compile_config or EdgeCompileConfig()
    passes = {}
    for name, program in methods.items():
        plans = [plan_of[id(one)] for one in partitioners[name]]
        for each in plans:
            program = each.pre_quant(program)
            config = each.compile_config(config)
        methods[name] = program
        ours = [EdgePasses(pipeline_of(each), [stage]) for stage in EDGE_STAGES for each in plans]
        passes[name] = [*_as_list(_for_method(transform_passes, name)), *ours]
    with hooks_paused(), our_errors_unwrapped():
        return exir.to_edge_transform_and_lower(
            methods, passes, partitioners, constant_methods, config, generate_etrecord
        )


def _plan_for(partitioner: Partitioner) -> Plan:
    try:
        return own_plan(partitioner) or plan(partitioner)
    except UnclaimedPartitionerError:
        return plan(CORE)


def _for_method(setting: Any, method: str) -> Any:
    return setting.get(method) if isinstance(setting, Mapping) else setting


def _as_list(passes: Any) -> list[Any]:
    if internals.is_program_pass_manager(passes):
        return passes.passes * passes.steps
    return [passes] if callable(passes) else list(passes or ())
