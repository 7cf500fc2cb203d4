"""``xnnpack.center_features``"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration import CalibratedPass, Calibration, Statistic
from et_passkit.engine import Draft, Program, Refusal, arguments, operand, shape, value
from et_passkit.passes.split_linear import linear_weights

_MOST_ROWS, _FEWEST_ROWS = 256, 8
_COARSE = 0.5  # A step, over the median feature's deviation. That feature then keeps 17 dB.
_LEAST_FINER = 2.0  # By less, the step does not shrink enough to pay for an operator.


class _Rows(Statistic):
    """A sample of a value's rows, at even steps through all calls."""

    def __init__(self) -> None:
        self._kept: list[Tensor] = []
        self._count, self._stride = 0, 1

    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        rows = result.reshape(-1, result.shape[-1])
        while (self._count + len(rows)) > _MOST_ROWS * self._stride:
            self._kept, self._stride = self._kept[::2], self._stride * 2
        self._kept += rows[-self._count % self._stride :: self._stride].clone()
        self._count += len(rows)

    def center(self) -> Tensor | None:
        """The median of each feature, if that drowns the others. A loud token would move a mean."""
        if len(self._kept) < _FEWEST_ROWS:
            return None
        rows = torch.stack(self._kept)
        center = rows.median(0).values
        deviation = (rows - center).abs().median() * 1.48  # As a normal distribution's.
        old, new = _step(rows), _step(rows - center)
        return center if old > _COARSE * deviation > 0 and old > _LEAST_FINER * new else None


class CenterFeatures(CalibratedPass[_Rows]):
    """A token has one scale, and GPT-2 has a few features that are always huge. They would set it.

    linear(x, w, b)  ->  linear(x - center, w, b + w @ center)

    The center is each feature's median. The pass fires where the usual feature would keep less than
    17 dB, and the step at least halves. It is undone only if the SQNR falls by over 3 dB, since
    that of such logits is mostly of their common offset.
    """

    keeps_meaning = False  # Inputs far smaller than the center lose digits.
    # GPT-2's logits share a large offset. Its noise decides their SQNR, and no prediction sees it.
    allowed_loss_db = 3.0

    def match(self, program: Program, calibration: Calibration) -> dict[Node, _Rows]:
        return {operand(layer): _Rows() for layer in _layers(program, calibration)}

    def run(self, draft: Draft, seen: Mapping[Node, _Rows], calibration: Calibration) -> None:
        centers, centered = {node: rows.center() for node, rows in seen.items()}, {}
        for layer in _layers(draft.program, calibration):
            if (center := centers[source := operand(layer)]) is None:
                continue
            try:
                weights = linear_weights(layer, draft.program)
            except Refusal as refusal:
                draft.remark(layer, f"not centered: {refusal}")
                continue
            edit, bias = draft.editor(layer), weights["weight"].double() @ center.double()
            if draft.program.is_written(source) or source not in centered:
                centered[source] = edit.emit(torch.sub, source, edit.constant(center, "center", ()))
            own = edit.constant((bias + weights.get("bias", 0)).float(), "bias", ())
            edit.replace(layer, edit.call_like(layer, input=centered[source], bias=own))
            draft.rewrites += 1


def _layers(program: Program, calibration: Calibration) -> list[Node]:
    return [
        layer
        for layer in program.find({"linear"})
        if (calibration.preset_of(layer) or "").startswith("dynamic-")
        if value(layer).dtype == torch.float32 and not program.in_branch(layer)
        if len(sizes := shape(arguments(layer)["weight"])) == 2 and all(sizes)
    ]


def _step(rows: Tensor) -> Tensor:
    """That of the median row in 8 bits."""
    return (rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)).median() / 255
