"""The stage that converts to edge, runs the edge passes, and lets each backend compile."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from executorch import exir
from executorch.exir import EdgeCompileConfig, EdgeProgramManager
from torch.export import ExportedProgram

from et_passkit.accuracy import runtime  # noqa: F401  to_executorch needs its kernels for q/dq.
from et_passkit.accuracy.execution import delegates_of
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import EDGE_STAGES
from et_passkit.engine import forks, internals
from et_passkit.engine.program import Program
from et_passkit.lowering.leftovers import Refusals
from et_passkit.lowering.request import Request
from et_passkit.lowering.routes import Route
from et_passkit.lowering.state import require_still_shared
from et_passkit.lowering.unit import Method, Unit
from et_passkit.planning.targets import unwrapped
from et_passkit.quantization.integer_io import IntegerEdges
from et_passkit.quantization.pt2e import tensors_of
from et_passkit.running import stages
from et_passkit.running.seams import seams_open
from et_passkit.toolchain.ranges import ranges_kept

paused: ContextVar[bool] = ContextVar("paused", default=False)


@contextmanager
def hooks_paused() -> Iterator[None]:
    """While we drive a lowering ourselves, partitioners must not run the passes a second time."""
    token = paused.set(True)
    try:
        yield
    finally:
        paused.reset(token)


def partition(
    unit: Unit, routes: Mapping[str, Route], request: Request
) -> tuple[Unit, EdgeProgramManager]:
    if request.is_drop_in:
        return unit, _in_one_call(unit, routes, request)
    unit = _compiled_together(unit.each(_alone, routes), routes)
    edges = {name: method.edge for name, method in unit.methods.items() if method.edge}
    (first, *others), constants = edges.values(), dict(request.constant_methods or {})
    if not others and "forward" in edges:  # It may have an ETRecord.
        return unit, first
    programs = {name: edge.exported_program() for name, edge in edges.items()}
    return unit, internals.unchecked_manager(programs, constants, first.compile_config)


def _alone(method: Method, route: Route) -> Method:
    """Each method has a compile of its own, since a backend may need them alike to join them."""
    (own, *others), request = route.vendors, route.request
    passes = stages.EdgePasses(own.schedule, EDGE_STAGES, method.inputs)
    passes.snapshots = []
    codes = (
        IntegerEdges(method.program, method.batches, method.feedback)
        if request.quantized_io
        else None
    )
    config = request.compile_config or own.toolchain.compile_config()
    constants = request.constant_methods
    with (
        ranges_kept(method.program),
        _listening(route),
        own.toolchain.refusals(refusals := Refusals()),
        hooks_paused(),
        stages.our_errors_unwrapped(),
        seams_open(own.schedule, own.toolchain) as waiting,
    ):
        edge = own.toolchain.lower(
            forks.runnable_copy(method.program),
            [passes, codes] if codes else [passes],
            [own.partitioner] if own.partitioner else [],
            compile_config=stages.compile_config(own.schedule, config),
            generate_etrecord=request.generate_etrecord,
            **{"constant_methods": dict(constants)} if constants else {},
        )
        if waiting and delegates_of(Program(edge.exported_program())):
            raise PasskitError(
                f"The backend of {own.schedule.catalog.name} never reached the seam of "
                f"{min(waiting)}. Install the ExecuTorch that its plugin asks for, or disable that."
            )
        # Given a list, ExecuTorch lets each decompose what those before it want whole.
        for other in others:
            edge = edge.to_backend(other.partitioner)
    require_still_shared(method, edge.exported_program())
    on_cpu = refusals.explain(edge.exported_program()) if own.partitioner else []
    around = passes.snapshots
    return replace(method, edge=edge, around_edge_passes=around, codes=codes, on_cpu=on_cpu)


def _compiled_together(unit: Unit, routes: Mapping[str, Route]) -> Unit:
    """For a backend that compiles weights into its binaries."""
    groups: dict[Any, list[str]] = {}
    for name, method in unit.methods.items():
        assert method.edge is not None
        delegates = delegates_of(Program(method.edge.exported_program()))
        model = Program(method.model)
        fixed = (tensor for own, tensor in tensors_of(model).items() if own not in model.mutated)
        largest = max(fixed, key=lambda tensor: tensor.numel(), default=None)
        if delegates and len(routes[name].vendors) == 1 and largest is not None:
            kind = id(largest), len(delegates), Program(method.program).is_quantized
            groups.setdefault(kind, []).append(name)
    methods = dict(unit.methods)
    for group in (group for group in groups.values() if len(group) > 1):
        toolchains = [routes[name].vendors[0].toolchain for name in group]
        binaries = toolchains[0].compile_together(toolchains) or ()
        methods |= {name: replace(methods[name], binaries=binaries) for name in group}
    return replace(unit, methods=methods)


def _in_one_call(unit: Unit, routes: Mapping[str, Route], request: Request) -> EdgeProgramManager:
    vendors = {id(v.partitioner): v for route in routes.values() for v in route.vendors}.values()
    configs = (vendor.toolchain.compile_config() for vendor in vendors)
    config = request.compile_config or next(configs, None) or EdgeCompileConfig()
    programs, passes = {}, {}
    with ExitStack() as stack, hooks_paused(), stages.our_errors_unwrapped():
        stack.enter_context(ranges_kept(*(method.program for method in unit.methods.values())))
        for vendor in vendors:
            stack.enter_context(seams_open(vendor.schedule, vendor.toolchain))
            config = stages.compile_config(vendor.schedule, config)
        for name, method in unit.methods.items():
            stack.enter_context(_listening(routes[name]))
            programs[name], passes[name] = _arranged(method.program, routes[name])
        partitioners = {name: list(route.request.partitioners) for name, route in routes.items()}
        return exir.to_edge_transform_and_lower(
            *(programs, passes, partitioners),
            *(request.constant_methods, config, request.generate_etrecord),
        )


def _arranged(program: ExportedProgram, route: Route) -> tuple[ExportedProgram, list[Any]]:
    """One method after the vendors' steps before ``to_edge``, and its edge passes in order."""
    vendors, given = route.vendors, route.request.transform_passes
    for vendor in vendors:
        program = vendor.toolchain.prepare(program, unwrapped(vendor.partitioner))
    # A backend's passes may fold q/dq away, or make the very mistake that ours guard against.
    is_theirs = [any(v.toolchain.is_backend_pass(one) for v in vendors) for one in given]
    split = [*is_theirs, True].index(True)
    theirs = given[split:]
    for vendor in vendors:
        theirs = vendor.toolchain.backend_passes(program, unwrapped(vendor.partitioner), theirs)
    ours = [stages.EdgePasses(v.schedule, [stage]) for stage in EDGE_STAGES for v in vendors]
    return program, [*given[:split], *ours, *theirs]


@contextmanager
def _listening(route: Route) -> Iterator[None]:
    with ExitStack() as stack:
        for part in filter(None, (route.cost_model, *route.devices)):
            stack.enter_context(part.listening())
        yield
