"""``core.widen_state``"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch.fx import Node

from et_passkit.calibration.base import CalibratedPass, Calibration
from et_passkit.contracts.spec import INT8
from et_passkit.engine import Draft, Program, aliasing, is_pointwise, is_tensor, value
from et_passkit.engine.forks import weight_nodes


class WidenState(CalibratedPass[None]):
    """State that moves by less than half a step in a frame sticks. Give its loop more bits."""

    def match(self, program: Program, calibration: Calibration) -> dict[Node, None]:
        if calibration.wide_preset is None:
            return {}
        loops = (_between(*ends) for ends in _ends(program, calibration))
        return {n: None for loop in loops for n in loop if calibration.preset_of(n) == INT8}

    def run(self, draft: Draft, seen: Mapping[Node, None], calibration: Calibration) -> None:
        assert calibration.wide_preset is not None
        for node in seen:
            calibration.set_preset(node, calibration.wide_preset)
        draft.rewrites += 1


def _ends(program: Program, calibration: Calibration) -> Iterator[tuple[list[Node], list[Node]]]:
    """Where all state is read, and where it is left for the next frame."""
    buffers = [n for n in weight_nodes(program) if program.state_name(n) in program.mutated]
    writers = list(aliasing.writes_to(aliasing.views(*buffers)))
    inputs, outputs = program.user_inputs(), program.user_outputs()
    yield buffers, writers
    yield (
        [inputs[k] for k in calibration.feedback],
        [outputs[k] for k in calibration.feedback.values()],
    )


def _between(reads: list[Node], writes: list[Node]) -> list[Node]:
    loop = _reached(reads, lambda n: n.users) & _reached(writes, lambda n: n.all_input_nodes)
    # A gain such as 0.005 is as fine as the step that it feeds.
    loop = _reached(list(loop), lambda n: filter(is_pointwise, n.all_input_nodes))
    return sorted(n for n in loop if is_tensor(n) and value(n).is_floating_point())


def _reached(starts: list[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(starts), list(starts)
    while pending:
        pending += (new := set(step(pending.pop())) - found)
        found |= new
    return found
