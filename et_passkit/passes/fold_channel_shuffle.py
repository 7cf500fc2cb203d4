"""``core.fold_channel_shuffle``"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import MOVEMENTS, Editor, Producer, Program, Refusal, Rewrite
from et_passkit.passes.channel_routes import Routes, Shuffle


@dataclass(frozen=True)
class Upstream:
    shuffle: Shuffle
    producer: Producer


class FoldChannelShuffle(Rewrite[Upstream | Routes]):
    """The order of channels is a matter of weights, so nothing has to move at run time.

    The convolution before a shuffle takes the order if nothing else reads its result:

        shuffle(relu(conv(x, w)))  ->  relu(conv(x, w[order]))

    Otherwise the channels stay where they are, and the layers that read them take it:

        conv(shuffle(cat(a, b)).chunk(2)[1], w)  ->  conv(cat(a[:, h:], b[:, h:]), w[:, order])
    """

    anchors = MOVEMENTS
    verb = "folded"

    def match(self, node: Node, program: Program) -> Upstream | Routes | None:
        shuffle = Shuffle.ending_at(node)
        if shuffle is None:
            return None
        movement = shuffle.movement
        movement.require_replaceable(program)
        with contextlib.suppress(Refusal):
            return Upstream(shuffle, Producer.of(movement.source, movement.nodes, program))
        return Routes(shuffle, program)

    def replace(self, found: Upstream | Routes, edit: Editor) -> None:
        if isinstance(found, Routes):
            found.rebuild(edit)
            return
        old = found.shuffle.movement.result
        reordered = found.producer.reorder(edit, found.shuffle.order)
        edit.substitute(old, reordered, found.producer.nodes)
