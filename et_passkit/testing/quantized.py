"""Compare a pre-quant pass with stock after quantization, which float equality says nothing about.

A rewrite moves the places where the quantizer puts its scales. An operator that shares its input's
scale, as a pool does, can lose every bit of a result that is much smaller than its input.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram

from et_passkit.api.plan import Plan, schedule_of
from et_passkit.api.plan import plan as make_plan
from et_passkit.calibration.base import Conditions
from et_passkit.calibration.calibrator import Calibrator
from et_passkit.contracts.parts import VENDORS_INT8
from et_passkit.contracts.spec import INT8, PassSpec
from et_passkit.data.calls import as_call
from et_passkit.engine.internals import pytree
from et_passkit.lowering.toolchains import toolchain_of
from et_passkit.planning.schedule import Schedule
from et_passkit.quantization.pt2e import Pt2e
from et_passkit.quantization.scheme import Scheme
from et_passkit.testing.assertions import plan_alone
from et_passkit.toolchain.base import Toolchain
from et_passkit.verification.outputs import Outputs, compare

Draw = Callable[[torch.Tensor, torch.Generator], torch.Tensor]


def _signed(like: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return torch.randn(like.shape, generator=generator)


def _rarely(like: torch.Tensor, generator: torch.Generator, share: float) -> torch.Tensor:
    return torch.rand(like.shape, generator=generator) < share


DISTRIBUTIONS: Mapping[str, Draw] = {
    "signed": _signed,
    # As after a relu that few values pass.
    "sparse": lambda x, rng: _signed(x, rng).abs() * _rarely(x, rng, 0.05),
    # As raw sensor data or pixels are.
    "offset": lambda x, rng: _signed(x, rng) + 5,
    # As in a trained transformer.
    "outliers": lambda x, rng: _signed(x, rng) * (1 + 15 * _rarely(x, rng, 0.01)),
}
# Enough that the SQNR of a result of ten values varies by well under 1 dB between two roundings.
_BATCHES = 32


def assert_quantizes_like_stock(
    name: str | PassSpec | Plan,
    model: torch.nn.Module,
    inputs: Sequence[Any],
    *,
    target: str | None = None,
    quantizer: Callable[[], Any] | None = None,
    limit_db: float = 1.0,
) -> dict[str, tuple[float, float]]:
    """Assert that a pre-quant pass fires, and costs at most ``limit_db`` of SQNR once quantized.

    Stock and the rewritten model are calibrated and run in PyTorch on signed, sparse, offset and
    outlier-heavy inputs. Gives the SQNR of both, stock first, for each of these.

    Args:
        name: An installed pass, a spec, or a whole plan.
        target: Whose plan supplies the chip, the options and the quantizer.
        quantizer: Makes a fresh quantizer, in place of the target's own.
    """
    __tracebackhide__ = True
    plan = name if isinstance(name, Plan) else plan_alone(name, target, "pre_quant", None)
    stock, earlier = torch.export.export(model, tuple(inputs)), len(plan.report.passes)
    ours, schedule = plan.pre_quant(stock), schedule_of(plan).adding([VENDORS_INT8])
    # With a quantizer of the caller's, the vendor's toolchain need not be installed.
    owner = schedule if target is None else schedule_of(make_plan(target))
    toolchain = Toolchain(owner.catalog.context) if quantizer else toolchain_of(owner)
    unmended = tuple(step for step in schedule.steps if not step.spec.remedy)  # They hide harm.
    flows = (stock, replace(schedule, steps=())), (ours, replace(schedule, steps=unmended))
    with toolchain.session():
        make = quantizer or toolchain.quantizer
        figures = {}
        for kind, draw in DISTRIBUTIONS.items():
            batches = _batches(inputs, draw)
            expected = _outputs(copy.deepcopy(model), batches)
            found = (_quantized(*flow, Pt2e(toolchain, make()), batches) for flow in flows)
            first, second = (min(o.sqnr_db for o in compare(expected, own)) for own in found)
            figures[kind] = first, second
    if not any(record.changed for record in plan.report.passes[earlier:]):
        raise AssertionError(f"no pass fired, so there is nothing to compare\n{plan.report}")
    if worse := {kind: pair for kind, pair in figures.items() if not pair[1] >= pair[0] - limit_db}:
        losses = (f"{kind} inputs go from {a:.1f} to {b:.1f} dB" for kind, (a, b) in worse.items())
        raise AssertionError(f"Once quantized, {'; '.join(losses)}")
    return figures


def _batches(inputs: Sequence[Any], draw: Draw) -> list[Any]:
    generator = torch.Generator().manual_seed(0)

    def drawn(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(x).copy_(draw(x, generator)) if x.is_floating_point() else x

    return [pytree.tree_map_only(torch.Tensor, drawn, tuple(inputs)) for _ in range(_BATCHES)]


def _outputs(module: Callable[..., Any], batches: list[Any]) -> Outputs:
    with torch.no_grad():
        calls = (pytree.tree_leaves(module(*copy.deepcopy(batch))) for batch in batches)
        return [pytree.tree_map_only(torch.Tensor, torch.clone, outputs) for outputs in calls]


def _quantized(program: ExportedProgram, schedule: Schedule, pt2e: Pt2e, batches: Any) -> Outputs:
    calls, int8 = list(map(as_call, batches)), Scheme({INT8: VENDORS_INT8}, INT8)
    calibrator = Calibrator(schedule, pt2e, calls[0], calls, Conditions(int8))
    return _outputs(
        calibrator.quantize(program, calibrator.calibrate(program))[0].module(), batches
    )
