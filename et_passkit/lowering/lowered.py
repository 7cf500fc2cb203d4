"""`Lowered`: what `lower` returns, and how that is run and serialised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    ExecutorchBackendConfig,
    ExecutorchProgramManager,
)

from et_passkit.accuracy.execution import delegates_of
from et_passkit.accuracy.simulation import Simulator
from et_passkit.accuracy.views import with_views_that_fit
from et_passkit.contracts.spec import CORE, Context
from et_passkit.data.calls import Call
from et_passkit.engine import forks, internals
from et_passkit.engine.internals import pytree
from et_passkit.engine.process import contained
from et_passkit.engine.program import Program
from et_passkit.lowering import state
from et_passkit.lowering.needs import firmware_of
from et_passkit.lowering.order import earlier_calls
from et_passkit.lowering.report import Report
from et_passkit.lowering.routes import Route
from et_passkit.lowering.unit import Method, Unit
from et_passkit.quantization.integer_io import as_codes, io_of
from et_passkit.toolchain.base import Toolchain
from et_passkit.toolchain.parts import LoweredMethod
from et_passkit.toolchain.ranges import ranges_kept

_LEFT_BY_TORCHAO = {"torchao.dequantize_affine"}  # The runtime has no kernel for it.


@dataclass(frozen=True)
class History:
    """How a result was made. ``is_edited`` once the user has transformed it."""

    unit: Unit
    routes: Mapping[str, Route]
    is_edited: bool = False

    def __deepcopy__(self, memo: Any) -> History:
        return self


class Lowered(EdgeProgramManager):
    """An ``EdgeProgramManager`` that knows how it was made, also after `transform`.

    Attributes:
        report: That of the lowering. Its cost and accuracy were measured before any `transform`.
    """

    def __init__(self, edge: EdgeProgramManager, history: History, report: Report) -> None:
        self.__dict__.update(vars(edge))
        self._history, self.report = history, report

    @contained
    def transform(self, passes: Any, compile_config: EdgeCompileConfig | None = None) -> Lowered:
        with ranges_kept(*internals.programs_of(self).values()):
            return self._edited(super().transform(passes, compile_config))

    @contained
    def to_backend(self, partitioner: Any) -> Lowered:
        with ranges_kept(*internals.programs_of(self).values()):
            return self._edited(super().to_backend(partitioner))

    @contained
    def to_executorch(
        self, config: ExecutorchBackendConfig | None = None
    ) -> ExecutorchProgramManager:
        """Serialise as the target's devices need it, and describe that in ``report.firmware``.

        This object stays as it was.
        """
        programs = internals.programs_of(self)
        built = _whole(self, config, self._history.unit.methods)
        for name, method in self._history.unit.methods.items():
            report_of(self, method).io = io_of(programs[name], method.codes, method.feedback)
        self.report.firmware = firmware_of(built, self._history.unit, self._history.routes)
        return built

    def _edited(self, edge: EdgeProgramManager) -> Lowered:
        return Lowered(edge, replace(self._history, is_edited=True), self.report)


def history_of(lowered: Lowered) -> History:
    """It is no attribute, so that it stays out of the API."""
    return lowered._history


def report_of(lowered: Lowered, method: Method) -> Report:
    return lowered.report.methods.get(method.name, lowered.report)


def lowered_method(edge: EdgeProgramManager, method: Method, route: Route) -> LoweredMethod:
    program = edge.exported_program(method.name)

    def serialise() -> ExecutorchProgramManager:
        alone = internals.unchecked_manager({method.name: program}, None, edge.compile_config)
        return _serialised(alone, route)

    inputs = _as_it_takes(edge, method, method.batches[0])
    return LoweredMethod(method.name, program, serialise, method.program, inputs)


def simulator_of(
    lowered: Lowered, name: str, skipped: str = "", validates: bool | None = None
) -> Simulator:
    """Unless ``validates`` is None, the earlier methods are played first, on that kind of data."""
    history = history_of(lowered)
    method, route = history.unit.methods[name], history.routes[name]
    own = lowered_method(lowered, method, route)
    own = replace(own, source=None) if history.is_edited or route.request.is_drop_in else own
    if validates is not None and (earlier := earlier_calls(method, history.unit, validates)):
        calls = [
            (other.name, _as_it_takes(lowered, other, call))
            for other, batches in earlier
            for call in batches
        ]
        own = played_after(own, lowered, calls)
    ports = io_of(own.program, method.codes)
    return Simulator(own, route.devices, ports, skipped, method.carried)


def played_after(
    own: LoweredMethod, lowered: Lowered, calls: Sequence[tuple[str, Sequence[Any]]]
) -> LoweredMethod:
    return replace(own, earlier=calls, serialise=lambda: _whole(lowered, None, {}))


def _as_it_takes(edge: EdgeProgramManager, method: Method, call: Call) -> list[Any]:
    inputs, program = pytree.tree_leaves(call), edge.exported_program(method.name)
    return as_codes(inputs, io_of(program, method.codes).inputs) if method.codes else inputs


def _whole(
    lowered: Lowered, config: ExecutorchBackendConfig | None, joined: Mapping[str, Method]
) -> ExecutorchProgramManager:
    """The ``joined`` methods get their common binaries, which a simulator may not load."""
    history, programs = history_of(lowered), internals.programs_of(lowered)
    for name, method in joined.items():
        if method.binaries and method.edge:
            programs[name] = forks.runnable_copy(programs[name])
            delegates = delegates_of(Program(programs[name]))
            backend = delegates_of(Program(method.edge.exported_program()))[0].backend_id
            own = [delegate for delegate in delegates if delegate.backend_id == backend]
            for delegate, binary in zip(own, method.binaries, strict=True):
                internals.set_binary(delegate, binary)
    shared = {name: method.shared for name, method in history.unit.methods.items()}
    first = next(iter(history.routes.values()))
    return _serialised(internals.manager_like(lowered, programs), first, config, shared)


def _serialised(
    edge: EdgeProgramManager,
    route: Route,
    config: ExecutorchBackendConfig | None = None,
    shared: Mapping[str, Mapping[str, str]] | None = None,
) -> ExecutorchProgramManager:
    programs, is_stock = internals.programs_of(edge), route.request.is_drop_in
    toolchain = Toolchain(Context(CORE)) if is_stock else route.vendors[0].toolchain

    def serialise(config: ExecutorchBackendConfig) -> ExecutorchProgramManager:
        copies = {name: forks.runnable_copy(program) for name, program in programs.items()}
        private = internals.manager_like(edge, copies)
        config = state.arranged(internals.programs_of(private), shared or {}, config)
        if not is_stock and any(Program(own).find(_LEFT_BY_TORCHAO) for own in copies.values()):
            config = replace(config, do_quant_fusion_and_const_prop=True)
        return toolchain.to_executorch(private, config)

    # With gradients, ExecuTorch cannot write a result of trained weights to a buffer.
    with torch.no_grad(), ranges_kept(*programs.values()):
        return with_views_that_fit(serialise, config or ExecutorchBackendConfig())
