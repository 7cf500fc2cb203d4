"""What firmware needs to load a serialised result: ExecuTorch's part, and each vendor's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from executorch.exir import ExecutorchProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule

from et_passkit.accuracy.execution import delegates_of
from et_passkit.engine.program import Program
from et_passkit.lowering import memory
from et_passkit.lowering.routes import Route
from et_passkit.lowering.unit import Unit
from et_passkit.reporting.deployment import Firmware, aligned
from et_passkit.toolchain.base import Toolchain


def firmware_of(
    built: ExecutorchProgramManager, unit: Unit, routes: Mapping[str, Route]
) -> Firmware:
    plans = [plan for plan in built.executorch_program.execution_plan if plan.name in unit.methods]
    names = {".".join(filter(None, (op.name, op.overload))) for p in plans for op in p.operators}
    scratch = [
        (delegate.backend_id, _scratch_of(delegate, route))
        for name, route in routes.items()
        for delegate in delegates_of(Program(built.exported_program(name)))
    ]
    temporary = [*map(memory.kernels_scratch, plans), *(size or 0 for _, size in scratch)]
    buffers = memory.planned_buffers(plans, any(one.shared for one in unit.methods.values()))
    ends = [buffer.offset + buffer.size for own in buffers.values() for buffer in own]
    builds = [toolchain.build_needs(sorted(names)) for toolchain in toolchains_of(routes)]
    return Firmware(
        pte_bytes=len(built.buffer),
        # C has no empty array.
        arena_bytes=aligned(max([1, *ends])),
        scratch_bytes=aligned(max([1, *temporary])),
        kernels=tuple(sorted(names)),
        backends=tuple(sorted({backend for backend, _ in scratch})),
        buffers=buffers,
        runtime_bytes={bits: memory.runtime_bytes(plans, bits // 8) for bits in (32, 64)},
        on_heap=tuple(sorted({backend for backend, size in scratch if size is None})),
        macros={key: item for build in builds for key, item in build.macros.items()},
        conditions={key: item for build in builds for key, item in build.conditions.items()},
    )


def toolchains_of(routes: Mapping[str, Route]) -> Sequence[Toolchain]:
    """For each target the first, whose session has seen all its methods."""
    found: dict[str, Toolchain] = {}
    for vendor in (vendor for route in routes.values() for vendor in route.vendors):
        found.setdefault(vendor.toolchain.context.name, vendor.toolchain)
    return list(found.values())


def _scratch_of(delegate: LoweredBackendModule, route: Route) -> int | None:
    sizes = (vendor.toolchain.scratch_bytes(delegate) for vendor in route.vendors)
    return max((size for size in sizes if size is not None), default=None)
