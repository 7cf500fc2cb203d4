"""``qualcomm.recompose_channel_shuffle``"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import Editor, Movement, Program, Rewrite
from et_passkit_qualcomm.passes import channels


@dataclass(frozen=True)
class Shuffle:
    movement: Movement
    groups: int


class RecomposeChannelShuffle(Rewrite[Shuffle]):
    """HTP has ShuffleNet's shuffle as one operator.

    view(transpose(view(x, [n, g, c / g, h, w]), 1, 2), [n, c, h, w])  ->  channel_shuffle(x, g)
    """

    anchors = channels.LAST_STEPS
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> Shuffle | None:
        for movement in channels.spelled_out(node):
            if groups := channels.shuffle_groups(movement.channel_order() or ()):
                return Shuffle(movement, groups)
        return None

    def check(self, found: Shuffle, program: Program) -> None:
        found.movement.require_replaceable(program)

    def replace(self, found: Shuffle, edit: Editor) -> None:
        source, result = found.movement.source, found.movement.result
        shuffled = channels.shuffle(edit, source, found.groups)
        edit.substitute(result, shuffled)
