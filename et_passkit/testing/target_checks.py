"""The conformance check for a plugin that declares a target: small models ship in every preset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from et_passkit.api.lowering import lower
from et_passkit.api.plan import plan, schedule_of
from et_passkit.contracts.errors import describe, warn
from et_passkit.contracts.parts import VENDORS_INT8
from et_passkit.contracts.spec import FLOAT, INT8
from et_passkit.lowering.toolchains import toolchain_of
from et_passkit.testing.cases import Case
from et_passkit.toolchain.base import Toolchain

SHIPS = "models ship"
MODELS = (
    Case(
        "convolutions",
        lambda m, x: m.b(m.a(x).relu()),
        (1, 8, 12, 12),
        parts={"a": lambda: nn.Conv2d(8, 16, 3, padding=1), "b": lambda: nn.Conv2d(16, 8, 1)},
    ),
    Case(
        "linear layers",
        lambda m, x: m.b(m.a(x).relu()),
        (8, 64),
        parts={"a": lambda: nn.Linear(64, 64), "b": lambda: nn.Linear(64, 32)},
    ),
)
_CALIBRATED, _VALIDATED = 4, 2


@dataclass(frozen=True)
class Shipment:
    """One model in one preset."""

    target: str
    preset: str
    model: Case

    def tried(self) -> tuple[int, str | None]:
        """Its delegates, and what is wrong. `lower` refuses a result that the backend spoils."""
        module, inputs = self.model.build()
        random = torch.Generator().manual_seed(0)
        batches = [
            tuple(torch.randn(x.shape, generator=random) for x in inputs)
            for _ in range(_CALIBRATED + _VALIDATED)
        ]
        is_float = self.preset == FLOAT
        try:
            edge = lower(
                module,
                inputs,
                self.target,
                quantizer=None if is_float else self.preset,
                calibration=None if is_float else batches[:_CALIBRATED],
                validation=batches[_CALIBRATED:],
            )
            edge.to_executorch()
        except Exception as error:
            return 0, describe(error)
        cost, accuracy = edge.report.cost, edge.report.accuracy
        assert cost and accuracy
        if not accuracy.is_simulated:
            warn(f"{self} were not run as they ship, but on {accuracy.ran_on}.")
        return cost.delegates, None

    def __str__(self) -> str:
        return f"{self.model.name} in {self.preset} for {self.target}"


def shipments(requested: str, models: Sequence[Case]) -> list[Shipment]:
    """Where no chip is named, they are for the target's first."""
    catalog = schedule_of(plan(requested)).catalog
    if models and (missing := catalog.target.missing()):
        warn(f"No model was lowered for {requested}. {missing}")
        return []
    if catalog.target.chips and not catalog.context.chip:
        return shipments(f"{catalog.context.target}:{catalog.target.chips[0]}", models)
    presets = [FLOAT, *catalog.parts.presets]
    is_implied = catalog.parts.presets.get(INT8) is VENDORS_INT8
    if is_implied and type(_toolchain(requested)).quantizer is Toolchain.quantizer:
        presets.remove(INT8)
    return [Shipment(requested, preset, model) for preset in presets for model in models]


def findings_of(work: Sequence[Shipment]) -> Iterator[list[str]]:
    """For each shipment in turn."""
    is_idle = True
    for shipment in work:
        delegates, fault = shipment.tried()
        is_idle = is_idle and not delegates and not fault
        found = [f"{shipment}: {fault}"] if fault else []
        if is_idle and shipment is work[-1] and _toolchain(shipment.target).partitioner(True):
            found.append(f"the partitioner of {shipment.target} takes no part of any model")
        yield found


def _toolchain(target: str) -> Toolchain:
    return toolchain_of(schedule_of(plan(target)))
