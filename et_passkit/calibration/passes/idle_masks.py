"""A mask that hid nothing in calibration would get no range, and hide nothing later."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.calibration.base import Calibration
from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import Program, is_tensor, value
from et_passkit.engine.provenance import locate
from et_passkit.passes.attention_masks import HIDING, is_template_for
from et_passkit.quantization.unrounded import unrounded
from et_passkit.verification.evaluator import CannotRun

_FILLERS = (0, 1, -1e4)  # Flags, token ids, lengths, and masks that are added as they come.


def pad_for(masks: Sequence[Node], program: Program, calibration: Calibration) -> bool:
    """Have the observers also see inputs with which these masks hide. False if none has inputs."""
    waiting = {mask: found for mask in masks if (found := _inputs_of(mask))}
    if not waiting:
        return False
    example = calibration.batches()[0]
    while waiting:
        mask, inputs = next(iter(waiting.items()))
        for node, pad in _paddings(inputs):
            given = zip(program.user_inputs(), example, strict=True)
            hiding = _hiding(program, [pad(x) if own is node else x for own, x in given], masks)
            if mask in hiding:
                calibration.observe_also(node, pad)
                waiting = {m: own for m, own in waiting.items() if m not in hiding}
                break
        else:
            raise PasskitError(
                f"the attention mask at {locate(mask) or mask.name} hides nothing in the "
                "calibration data, so it could hide nothing later. Add a batch with padding"
            )
    return True


def _paddings(inputs: Sequence[Node]) -> Iterator[tuple[Node, Callable[[Tensor], Tensor]]]:
    for node, axis, filler in itertools.product(inputs, (-1, -2), _FILLERS):
        if filler >= 0 or value(node).is_floating_point():
            yield node, partial(_padded, axis, filler)


def _padded(axis: int, filler: float, x: Tensor) -> Tensor:
    rows = torch.atleast_2d(x := x.clone()).movedim(axis, 0)
    rows[len(rows) // 2 :] = filler
    return x


def _hiding(program: Program, inputs: Sequence[Any], masks: Sequence[Node]) -> set[Node]:
    """The masks that hide some scores for these inputs, and keep others."""
    found = set()

    def look(node: Node, operands: Any, result: Any) -> Any:
        if node in masks:
            is_hidden = result <= HIDING if result.is_floating_point() else result
            found.update([node] * bool(is_hidden.any() and not is_hidden.all()))
        return result

    for node, item in zip(program.user_inputs(), inputs, strict=True):
        look(node, {}, item)
    try:
        unrounded(program, None, look)(inputs)
    except CannotRun:
        return set()
    return found


def _inputs_of(mask: Node) -> list[Node]:
    found, pending = {mask}, [mask]
    while pending:
        if not is_template_for(later := pending.pop()):
            pending += set(later.all_input_nodes) - found
            found.update(later.all_input_nodes)
    return sorted((n for n in found if n.op == "placeholder" and is_tensor(n)), reverse=True)
