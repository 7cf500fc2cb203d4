"""Say what was chosen for each layer, and why."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from torch.fx import Node

from et_passkit.calibration.weights import weights_of
from et_passkit.contracts.spec import INT8
from et_passkit.engine.ops import is_tensor, written_as
from et_passkit.engine.program import Program
from et_passkit.precision.moves import Mix, Move
from et_passkit.precision.planner import Planner
from et_passkit.quantization.layers import Layer, layer_of, spelled
from et_passkit.quantization.overrides import Override, Overrides
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.quantization import Choice
from et_passkit.reporting.tables import amount
from et_passkit.verification.noise import decibels


def overridden(program: Program, overrides: Overrides) -> dict[Override, list[Choice]]:
    """The layers that each override decides, in a program that the passes have rewritten."""
    nodes: dict[tuple[Override, Layer], list[Node]] = defaultdict(list)
    for node in program.nodes():
        if node.op == "call_function" and is_tensor(node) and (override := overrides.at(node)):
            nodes[override, layer_of(node)].append(node)
    found: dict[Override, list[Choice]] = {override: [] for override in overrides.entries}
    for (override, layer), own in nodes.items():
        reason = f"the override {override.key!r}"
        found[override].append(Choice(*layer, _operators(own), override.preset, reason))
    return found


def replayed(scheme: Scheme, unfolded: Program) -> list[Choice]:
    """The layers that a saved mix decides."""
    layers = map(layer_of, unfolded.nodes() if scheme.layers else ())
    levels: dict[Layer, int | None] = {one: None for one in layers if spelled(one) in scheme.layers}
    for weight in weights_of(unfolded) if scheme.levels else ():
        if (count := scheme.levels.get(weight.name, math.inf)) < weight.largest_code:
            levels[layer_of(weight.layer)] = int(count)
    return [
        Choice(
            *one, (), scheme.layers.get(spelled(one), scheme.default), "the saved plan", levels[one]
        )
        for one in sorted(levels, key=spelled)
    ]


def searched(planner: Planner, taken: Sequence[Move], unit: str) -> list[Choice]:
    """One for each group. The layers that int8 harms most come first, then the largest savings."""
    mix, ranked = Mix.of(taken), []
    for group in planner.groups:
        moves = [move for move in planner.moves if move.group is group]
        narrowing = [move for move in moves if move.levels is None]
        coarsening = [move for move in moves if move.levels]
        shown = narrowing + ([move for move in coarsening if move in taken] or coarsening[:1])
        reasons = [_reason(move, move in taken, unit) for move in shown]
        is_wide = planner.is_wide and group not in mix.narrowed
        choice = Choice(
            *group.layers[0],
            operators=_operators(group.nodes),
            preset=planner.start.default if is_wide else INT8,
            reason="; ".join(reasons) or "int8 meets the budget",
            weight_levels=mix.levels.get(group),
        )
        saving = sum(move.saving for move in taken if move.group is group)
        ranked.append(((0, -narrowing[0].noise) if is_wide else (1, -saving), choice))
    return [choice for _, choice in sorted(ranked, key=lambda pair: pair[0])]


def _reason(move: Move, is_taken: bool, unit: str) -> str:
    setting = f"±{move.levels}" if move.levels else INT8
    saved = f"about {amount(float(f'{move.saving:.2g}'))} {unit}"
    if move.saving <= 0:
        saved = "a conversion" if is_taken else "nothing"
    leaves, saves = ("leaves", "saves") if is_taken else ("would leave", "save")
    return f"{setting} here alone {leaves} {decibels(move.noise):.1f} dB and {saves} {saved}"


def _operators(nodes: Sequence[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(written_as, nodes)))
