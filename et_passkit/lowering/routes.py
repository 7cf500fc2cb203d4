"""What a request comes to for each method: its passes, toolchains, quantizer and parts."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from et_passkit.accuracy.metrics import USUAL, metrics_of
from et_passkit.accuracy.scoring import Scorer
from et_passkit.accuracy.simulation import Device
from et_passkit.calibration.base import Conditions
from et_passkit.calibration.calibrator import Calibrator
from et_passkit.calibration.settled import Settled
from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.parts import COARSEN_WEIGHTS, ROUND_WEIGHTS, VENDORS_INT8, Preset
from et_passkit.contracts.spec import FLOAT, INT8
from et_passkit.data.calls import is_held_out
from et_passkit.engine.program import Program
from et_passkit.lowering.request import Request
from et_passkit.lowering.toolchains import toolchain_for, toolchain_of
from et_passkit.lowering.unit import Method, Unit, naming
from et_passkit.planning.saved import SavedMix
from et_passkit.planning.schedule import Schedule
from et_passkit.planning.target_options import SRAM
from et_passkit.quantization.overrides import Overrides
from et_passkit.quantization.pt2e import Pt2e
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.observer import Observer
from et_passkit.running.audit import auditing
from et_passkit.search.limits import read_limits
from et_passkit.toolchain.base import Toolchain
from et_passkit.toolchain.parts import CostModel

FEWER_LEVELS = Preset("levels", "", passes=[COARSEN_WEIGHTS, ROUND_WEIGHTS], quantizes=False)


@dataclass(frozen=True)
class Vendor:
    """One target of a request. Its ``partitioner`` is None if all stays on the CPU."""

    schedule: Schedule
    toolchain: Toolchain
    partitioner: Any

    @property
    def wide_preset(self) -> str | None:
        """What a layer can have in place of int8. None if the quantizer cannot mix presets."""
        presets, wide = (
            self.schedule.catalog.parts.presets,
            self.schedule.catalog.target.wide_preset,
        )
        can_mix = type(self.toolchain).mixed_quantizer is not Toolchain.mixed_quantizer
        if can_mix or presets.get(INT8, VENDORS_INT8).quantizer:
            return wide if wide in presets else FLOAT
        return None


@dataclass(frozen=True)
class Route:
    """``quantizer`` is None if this lowering quantizes nothing."""

    request: Request
    vendors: tuple[Vendor, ...]
    devices: tuple[Device, ...] = ()
    scheme: Scheme | None = None
    quantizer: Any = None
    cost_model: CostModel | None = None
    scorer: Scorer = field(default_factory=Scorer)
    settled: Settled | None = None

    def calibrator(self, method: Method) -> Calibrator:
        own, batches = self.vendors[0], method.batches
        if self.request.mix and self.request.mix.holds_out:
            batches = [call for k, call in enumerate(batches) if not is_held_out(k)]
        pt2e, wide = Pt2e(own.toolchain, self.quantizer, self.scheme), own.wide_preset
        has_codes = bool(self.request.quantized_io)
        conditions = Conditions(self.scheme, wide, has_codes, method.feedback, self.settled)
        return Calibrator(own.schedule, pt2e, method.example, batches, conditions)


@contextmanager
def routes_for(unit: Unit, request: Request, report: Observer) -> Iterator[dict[str, Route]]:
    """In it, each vendor's stack is in use, and audited if its plan says so."""
    routes, entered = {}, set()
    settled = Settled() if len(unit.methods) > 1 else None
    with ExitStack() as stack:
        for name, method in unit.methods.items():
            own = request.of(name)
            with naming(name, unit.is_named):
                toolchains = _toolchains(own)
                for target, toolchain in zip(own.targets, toolchains, strict=True):
                    toolchain.method = name
                    if id(target) not in entered:
                        entered.add(id(target))
                        stack.enter_context(toolchain.session())
                        watched = target.observed_by(report)
                        stack.enter_context(auditing(watched, toolchain, method.inputs))
                route = _of_the_drop_in if own.is_drop_in else _of_lower
                routes[name] = replace(route(method, own, toolchains, report), settled=settled)
        yield routes


def scheme_of(method: Method, request: Request) -> Scheme | None:
    if request.preset is None:
        return None
    parts, mix = request.targets[0].catalog.parts, request.mix or SavedMix("")
    overrides = Overrides.read(request.overrides, Program(method.model), parts)
    layers = {(one.module, one.line): parts.preset_name(one.preset) for one in mix.layers}
    default = parts.preset_name(request.preset)
    return Scheme(parts.presets, default, overrides, layers, mix.weight_levels)


def _toolchains(request: Request) -> list[Toolchain]:
    if request.is_drop_in:
        return list(map(toolchain_for, request.targets, request.partitioners))
    return list(map(toolchain_of, request.targets))


def _of_lower(method: Method, request: Request, tools: list[Toolchain], report: Observer) -> Route:
    (first, *others), scheme = request.targets, scheme_of(method, request)
    quantizer = scheme.quantizer(tools[0]) if scheme else request.quantizer
    was_quantized = Program(method.model).is_quantized
    if was_quantized and quantizer is not None:
        raise PasskitError("The model is already quantized. Give its float form, or no quantizer.")
    is_quantized = was_quantized or quantizer is not None
    if request.quantized_io and not is_quantized:
        raise PasskitError("quantized_io needs a quantized model. Add quantizer='int8'.")
    int8 = first.catalog.parts.presets.get(INT8, VENDORS_INT8)  # Any Quantizer gets its passes.
    presets = scheme.in_use if scheme else [int8] * (quantizer is not None)
    first = first.adding([*presets, *[FEWER_LEVELS] * bool(scheme and scheme.levels)])
    if not (method.calibration or request.is_trial):  # A dummy example would teach them wrong.
        first = replace(first, steps=tuple(s for s in first.steps if not s.spec.calibrated))
    vendors = tuple(
        Vendor(s.observed_by(report), t, t.context.partitioner or t.partitioner(is_quantized))
        for s, t in zip((first, *others), tools, strict=True)
    )
    if others and not all(vendor.partitioner for vendor in vendors):
        raise PasskitError("In a list of targets, each needs a partitioner. Give one target.")
    parts = first.catalog.parts
    devices = parts.build("simulator", request.simulator), *_simulators(others)
    cost_model = parts.build("cost_model", request.cost_model)
    is_asked = request.estimates or request.cost_model or SRAM in first.catalog.context.options
    cost_model = cost_model if cost_model and (is_asked or cost_model.is_cheap) else None
    limits = read_limits(request.limits)
    usual = {name: kind(first.catalog.context) for name, kind in USUAL.items() if method.validation}
    asked, labels = metrics_of(request.metrics, parts, limits), method.labels.get("validation")
    scorer = Scorer(asked, limits, usual, labels)
    scorer.require_labels()
    return Route(request, vendors, devices, scheme, quantizer, cost_model, scorer)


def _of_the_drop_in(_: Method, request: Request, tools: list[Toolchain], report: Observer) -> Route:
    schedules = (target.observed_by(report) for target in request.targets)
    vendors = tuple(map(Vendor, schedules, tools, request.partitioners))
    own = [vendor.schedule for vendor in vendors if type(vendor.toolchain) is not Toolchain]
    return Route(request, vendors, tuple(_simulators(own)))


def _simulators(targets: list[Schedule]) -> list[Device]:
    return [target.catalog.parts.build("simulator") for target in targets]
