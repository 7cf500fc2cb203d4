"""``core.select_median``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, operand, require, shape, value
from et_passkit.passes.legalising import (
    require_plain_floats,
    require_values_alone,
    substitute_results,
)

_LONGEST_NETWORK = 49  # A filter of 7x7. Each value costs five operators.


@dataclass(frozen=True)
class SelectMedian(Rewrite[Node]):
    """No backend has a median, nor has ExecuTorch's runtime.

        median(x)  ->  the last of topk(x, n // 2 + 1), or the middle of a sorting network

    Attributes:
        has_topk: Whether the chip has that operator.
    """

    has_topk: bool = False

    anchors = ("median",)
    verb = "selected"

    def match(self, node: Node, program: Program) -> Node | None:
        return node

    def check(self, node: Node, program: Program) -> None:
        x, dim = operand(node), arguments(node).get("dim")
        require_plain_floats(x, program)
        require_values_alone(node)
        count = value(x).numel() if dim is None or not shape(x) else shape(x)[dim]
        is_short = self.has_topk or count <= _LONGEST_NETWORK
        require(is_short, f"sorting {count:,} values takes too many operators")

    def replace(self, node: Node, edit: Editor) -> None:
        dim = arguments(node).get("dim")
        sizes = value(node).shape if dim is None else value(node)[0].shape
        select = _by_topk if self.has_topk else _by_network

        def median(x: Tensor) -> Tensor:
            if dim is None or x.dim() < 2:
                rows = x.reshape(1, -1)
            else:
                order = sorted(range(x.dim()), key=lambda axis: axis == dim % x.dim())
                rows = x if order == sorted(order) else x.permute(order)
            return (select(rows) if rows.shape[-1] > 1 else rows).reshape(sizes)

        substitute_results(edit, node, [edit.emit(median, operand(node))])


def _by_topk(rows: Tensor) -> Tensor:
    return rows.topk(rows.shape[-1] // 2 + 1).values[..., -1:]


def _by_network(rows: Tensor) -> Tensor:
    """Odd-even transposition sort, with the even and the odd places in a tensor each."""
    count = rows.shape[-1]
    even, odd = rows[..., count // 2 :], rows[..., : count // 2]
    for turn in range(count):
        if turn % 2 == 0:
            even, odd = _exchanged(even, odd, 0)
        elif count > 2:
            odd, even = _exchanged(odd, even, 1)
    place, is_odd = divmod((count - 1) // 2, 2)
    return (odd if is_odd else even)[..., place : place + 1]


def _exchanged(low: Tensor, high: Tensor, skipped: int) -> tuple[Tensor, Tensor]:
    """Put each of ``low`` in order with the one of ``high`` that is ``skipped`` places on."""
    pairs = min(low.shape[-1], high.shape[-1] - skipped)
    left, right = low[..., :pairs], high[..., skipped : skipped + pairs]
    return (
        _joined(torch.minimum(left, right), low[..., pairs:]),
        _joined(high[..., :skipped], torch.maximum(left, right), high[..., skipped + pairs :]),
    )


def _joined(*parts: Tensor) -> Tensor:
    filled = [part for part in parts if part.numel()]
    return torch.cat(filled, -1) if len(filled) > 1 else filled[0]
