"""``core.equalize_channels``"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.passes.balancing import Rounding, balanced
from et_passkit.calibration.passes.discarding import what_is_read
from et_passkit.calibration.passes.scaled_channels import GATED, ScaledChannels, layer_axis
from et_passkit.calibration.statistics import Means, Ranges
from et_passkit.calibration.weights import is_own
from et_passkit.contracts.errors import one_line
from et_passkit.contracts.spec import INT8
from et_passkit.engine import (
    Draft,
    Program,
    Refusal,
    arguments,
    float_weight,
    only_user,
    op_name,
    operand,
    require,
    same_size,
    shape,
    users,
)
from et_passkit.engine.convolution import times_inputs
from et_passkit.engine.forks import store
from et_passkit.verification.evaluator import CannotRun

EQUALIZED = "et_passkit.equalized"
"""The key of ``node.meta`` that marks a value whose channels are no longer the model's own."""

_STEP_POWER = 1 / 255**2 / 12  # Of rounding, in a range of 1.
_OF_WEIGHTS = 1.2  # Their codes span twice the reach, and bias correction takes most of that noise.
# By how much the outputs' noise must fall, as a share of their power. A gate costs two operators.
_LEAST_GAIN, _LEAST_GAIN_OF_A_GATE = 1e-3, 3e-3


class _Powers(Means):
    def add(self, node: Node, operands: Mapping[Node, Any], result: Any) -> None:
        super().add(node, operands, result.square())


Seen = Mapping[Node, tuple[Ranges, _Powers | None]]


class EqualizeChannels(CalibratedPass[tuple[Ranges, _Powers | None]]):
    """One scale must serve all channels, and the quiet ones get few of its steps.

        second(f(first(x)))  ->  second(s * f(first(x) / s)), with s folded into both layers

    That holds for ReLU, pools, sums and gates. A hardswish or a SiLU is ``x * gate(x)``, and its
    gate reads ``x`` through a depthwise layer that restores the scale.

    A gate costs cycles, so it is added only where it takes away noise of 0.3% of the outputs'
    power. No scale passes through ReLU6 or GELU. The scales minimise the noise at the outputs,
    which the gradients predict.
    """

    def match(self, program: Program, calibration: Calibration) -> Seen:
        found = list(_sets(program, calibration))
        read = {operand(layer) for channels in found for layer in channels.consumers}
        axes = (pair for channels in found for pair in channels.axes.items())
        return {node: (Ranges(k), _Powers(k) if node in read else None) for node, k in axes}

    def run(self, draft: Draft, seen: Seen, calibration: Calibration) -> None:
        sets, chosen = list(_sets(draft.program, calibration)), []
        axes = {node: axis for channels in sets for node, axis in channels.axes.items()}
        for channels in sets:
            axes |= {layer: channels.axes[operand(layer)] for layer in channels.consumers}
        try:
            sensitivities = calibration.sensitivities(draft.program, axes)
        except (CannotRun, RuntimeError) as error:
            draft.remark(min(seen), f"left as it was: it has no gradient ({one_line(error)})")
            return
        for channels in sets:
            scales, gain = balanced(list(_roundings(channels, seen, sensitivities, draft.program)))
            if gain >= (_LEAST_GAIN_OF_A_GATE if channels.gated else _LEAST_GAIN):
                chosen.append((channels, scales))
        for channels, scales in chosen:
            _scale_weights(channels, scales, draft)
        for channels, scales in chosen:
            for node in channels.axes:
                draft.editor(node).annotate(node, EQUALIZED, True)
            for node in channels.gated:
                _open_gate(node, scales, draft)
        draft.rewrites += len(chosen)


def _sets(program: Program, calibration: Calibration) -> Iterator[ScaledChannels]:
    done: set[Node] = set()
    for layer in program.find({"linear", "convolution"}):
        try:
            if layer in done or layer_axis(layer, program) is None:
                continue
            channels = ScaledChannels.of(layer, program)
            done.update(channels.producers)
            require(
                not any(same_size(n, 0) for node in channels.axes for n in shape(node)),
                "it is empty",
            )
            for node in channels.gated:
                require((channels.axes[node], len(shape(node))) == (1, 4), "it is no image")
                require(only_user(operand(node)), "its input is also used elsewhere")
        except Refusal:
            continue
        if all(calibration.preset_of(node) == INT8 for node in channels.axes):
            yield channels


def _roundings(
    channels: ScaledChannels, seen: Seen, sensitivities: Mapping[Node, Tensor], program: Program
) -> Iterator[Rounding]:
    for node in channels.axes:
        (floor, _), (ranges, _) = what_is_read(users(node)), seen[node]
        if floor:  # Before a ReLU nothing is rounded.
            low, high = ranges.low.clamp(min=floor, max=0), ranges.high.clamp(min=0)
            reach = high.maximum(-low)
            span = (high.max() - low.min()) / reach.max().clamp(min=1e-30)
            yield Rounding(reach[None], span[None] ** 2 * _STEP_POWER, sensitivities[node], -1)
    for layer in channels.consumers:
        weight, powers = float_weight(arguments(layer)["weight"], program), seen[operand(layer)][1]
        # A depthwise layer has a step for each channel, and loses nothing.
        if powers and weight.shape[1] == len(powers.mean):
            taps = weight.abs()[..., None].flatten(2)
            harms = sensitivities[layer] * _STEP_POWER * _OF_WEIGHTS * taps.shape[2]
            yield Rounding(taps.amax(2), harms, powers.mean, 1)


def _scale_weights(channels: ScaledChannels, scales: Tensor, draft: Draft) -> None:
    for layer in channels.producers:
        for key in ("weight", "bias"):
            if (node := arguments(layer)[key]) is not None:
                old = float_weight(node, draft.program)
                _set(layer, key, old / scales.view(-1, *[1] * (old.dim() - 1)), draft)
    for layer in channels.consumers:
        old = float_weight(arguments(layer)["weight"], draft.program)
        _set(layer, "weight", times_inputs(old, scales), draft)


def _set(layer: Node, key: str, tensor: Tensor, draft: Draft) -> None:
    """In place where it can be, since a saved plan knows a weight by its name."""
    if is_own(old := arguments(layer)[key], draft.program):
        store(draft.program, old, tensor)
    else:
        layer.replace_input_with(old, (edit := draft.editor(layer)).constant(tensor, key, [old]))
        edit.erase(old)


def _open_gate(node: Node, scales: Tensor, draft: Draft) -> None:
    edit, is_hard = draft.editor(node), op_name(node) == GATED[0]
    weight, bias = (scales / 6, 0.5) if is_hard else (scales, 0.0)

    def gated(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inner = functional.conv2d(x, weight, bias, groups=len(scales))
        return x * (functional.hardtanh(inner, 0.0, 1.0) if is_hard else inner.sigmoid())

    constants = {"gate": weight.view(-1, 1, 1, 1), "gate_bias": torch.full_like(scales, bias)}
    stored = (edit.constant(tensor, name, ()) for name, tensor in constants.items())
    edit.substitute(node, edit.emit(gated, operand(node), *stored), [node])
