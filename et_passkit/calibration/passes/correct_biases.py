"""``core.correct_biases``"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.passes.nonlinearity import Nonlinearity, has_one_tap
from et_passkit.calibration.weights import stored_bias
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program, arguments, op_name, shape, value
from et_passkit.engine.forks import store
from et_passkit.engine.sizes import example_size

_MOST_BATCHES = 32
_OUTLYING = 3.0  # A batch whose error is so many times the median is left out.
_DAMPING = 0.1  # Of a channel's steepest slope, squared. One that is seldom open moves less.
_MOST_VALUES = 2**25  # In the largest result, over all batches, which are held side by side.


class CorrectBiases(CalibratedPass[None]):
    """Move each bias against its layer's error, which the layers after it would amplify.

    The batches go through the float and the quantized graph abreast, so each layer is measured
    behind those that have been corrected.
    """

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        if program.mutated or calibration.feedback:  # A frame depends on all before it.
            return {}
        layers = program.find({"linear", "convolution"})
        wanted = (layer for layer in layers if calibration.preset_of(layer) == INT8)
        summing = (layer for layer in wanted if not has_one_tap(layer))  # The others open gates.
        return dict.fromkeys(layer for layer in summing if stored_bias(layer, program))

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        program = draft.program
        largest = max(example_size(value(layer).numel()) for layer in seen)
        count = min(max(_MOST_VALUES // max(largest, 1), 1), _MOST_BATCHES)
        exact, rounded = calibration.abreast(program, count)
        for node in program.graph.nodes:
            expected, actual = exact.step(node), rounded.step(node)
            if node in seen and (bias := stored_bias(node, program)):
                error = _best_shift(node, Nonlinearity(node, program), expected, actual)
                if error.isfinite().all():
                    old = program.stored(bias).detach()
                    store(program, bias, old + error.to(old.dtype))
                    for result in actual:
                        result.movedim(_channel_axis(node), -1).add_(error)
                    draft.rewrites += 1


def _channel_axis(layer: Node) -> int:
    return -1 if op_name(layer) == "linear" else 1 - len(shape(arguments(layer)["weight"]))


def _best_shift(
    layer: Node, function: Nonlinearity, expected: Sequence[Tensor], actual: Sequence[Tensor]
) -> Tensor:
    """The shift with the least squared error behind the activation.

    Most of a SiLU's inputs are negative and count for little. Their mean would mislead.
    """

    def by_channel(values: Tensor) -> Tensor:
        return values.movedim(_channel_axis(layer), 0)[..., None].flatten(1)

    def moments(old: Tensor, new: Tensor) -> Tensor:
        wanted, slopes = function.with_slopes(old)
        error, power = by_channel(slopes * (wanted - function(new))), by_channel(slopes.square())
        return torch.stack([error.mean(1), power.mean(1), power.amax(1)])

    errors, powers, peaks = torch.stack(list(map(moments, expected, actual)), 1)
    sizes = errors.norm(dim=1)
    usual = errors[~(sizes > _OUTLYING * sizes.median())].mean(0)
    power = (powers.mean(0) + _DAMPING * peaks.amax(0)) / (1 + _DAMPING)
    return (usual / power).where(power > 0, 0)
