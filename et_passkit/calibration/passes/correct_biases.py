"""``core.correct_biases``"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.calibration.passes.discarding import what_is_read
from et_passkit.calibration.weights import stored_bias
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program, arguments, op_name, readers, shape, value
from et_passkit.engine.forks import store
from et_passkit.engine.sizes import example_size

_MOST_BATCHES = 32
_OUTLYING = 3.0  # A batch whose error is so many times the median is left out.
_MOST_VALUES = 2**25  # In the largest result, over all batches, which are held side by side.


class CorrectBiases(CalibratedPass[None]):
    """Move each bias by the mean error of its layer, which the layers after it would amplify.

    The batches go through the float and the quantized graph abreast, so each layer is measured
    behind those that have been corrected.
    """

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        if program.mutated or calibration.feedback:  # A frame depends on all before it.
            return {}
        layers = program.find({"linear", "convolution"})
        wanted = (layer for layer in layers if calibration.preset_of(layer) == INT8)
        return dict.fromkeys(
            layer for layer in wanted if _sums(layer) and stored_bias(layer, program)
        )

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        program = draft.program
        largest = max(example_size(value(layer).numel()) for layer in seen)
        count = min(max(_MOST_VALUES // max(largest, 1), 1), _MOST_BATCHES)
        exact, rounded = calibration.abreast(program, count)
        for node in program.graph.nodes:
            expected, actual = exact.step(node), rounded.step(node)
            if node in seen and (bias := stored_bias(node, program)):
                error = _mean_error(node, expected, actual)
                if error.isfinite().all():
                    old = program.stored(bias).detach()
                    store(program, bias, old + error.to(old.dtype))
                    for result in actual:
                        result.movedim(_channel_axis(node), -1).add_(error)
                    draft.rewrites += 1


def _sums(layer: Node) -> bool:
    """One weight alone has no error. Such a layer opens a gate, and its input is clipped."""
    return math.prod(shape(arguments(layer)["weight"])[1:]) > 1


def _channel_axis(layer: Node) -> int:
    return -1 if op_name(layer) == "linear" else 1 - len(shape(arguments(layer)["weight"]))


def _mean_error(layer: Node, expected: Sequence[Tensor], actual: Sequence[Tensor]) -> Tensor:
    """In what is read of it. One input far beyond the ranges must not shift all the others."""
    bounds, axis = what_is_read(readers(layer)), _channel_axis(layer)
    pairs = zip(expected, actual, strict=True)
    differences = (old.clamp(*bounds) - new.clamp(*bounds) for old, new in pairs)
    errors = torch.stack(
        [one.movedim(axis, 0)[..., None].flatten(1).mean(1) for one in differences]
    )
    sizes = errors.norm(dim=1)
    return errors[~(sizes > _OUTLYING * sizes.median())].mean(0)
