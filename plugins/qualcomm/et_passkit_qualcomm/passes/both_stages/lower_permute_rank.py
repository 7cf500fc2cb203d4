"""``qualcomm.lower_permute_rank``"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    input_qparams,
    is_static,
    moves_data,
    op_name,
    operand,
    permutation_of,
    require,
    same_size,
    shape,
    value,
)
from et_passkit_qualcomm.passes.folded import require_unfolded

_HIGHEST_RANK = 5  # The HTP compiler refuses a transpose or reshape of rank 6.
_RESHAPES = ("view", "flatten", "unflatten", "squeeze", "unsqueeze")
_COPIES = ("clone", "alias", "quantize", "dequantize")
_PERMUTES = ("permute", "transpose")

Step = tuple[list[Any], Sequence[int]]
"""Sizes to reshape to, then a permutation."""


@dataclass(frozen=True)
class Rearrangement:
    """``chain`` runs back from the result to the first node that reads the source."""

    chain: list[Node]
    steps: list[Step]

    @property
    def source(self) -> Node:
        return operand(self.chain[-1])


class LowerPermuteRank(Rewrite[Rearrangement]):
    """HTP stops at rank 5. Axes that travel together can merge, and the rest can move in turns.

        view(permute(view(x, rank 6)))  ->  view(permute(view(x, rank 5 or less))), once or more

    This also takes away every look-alike that the backend would misread as ``pixel_unshuffle``.
    """

    anchors = _RESHAPES

    def match(self, node: Node, program: Program) -> Rearrangement | None:
        if len(shape(node)) > _HIGHEST_RANK:
            return None
        chain = [node]

        def extend(names: tuple[str, ...]) -> None:
            while len(shape(source := operand(chain[-1]))) > _HIGHEST_RANK:
                if op_name(source) not in names + _COPIES or not moves_data(source):
                    return
                chain.append(source)

        for names in (_RESHAPES, _PERMUTES, _RESHAPES):
            extend(names)
        permutes = [link for link in reversed(chain) if op_name(link) in _PERMUTES]
        if not permutes:
            return None
        sizes = list(shape(operand(permutes[0])))
        order = list(range(len(sizes)))
        for permute in permutes:
            order = [order[axis] for axis in permutation_of(permute) or ()]
        return Rearrangement(chain, list(_steps(sizes, order)))

    def check(self, found: Rearrangement, program: Program) -> None:
        source, result = found.source, found.chain[0]
        require_unfolded(result)
        for sizes in (*(sizes for sizes, _ in found.steps), shape(result)):
            require(sum(not is_static(size) for size in sizes) < 2, "several sizes are dynamic")
        require(not any(same_size(size, 0) for size in shape(source)), "it is empty")
        changed = any(program.is_written(operand(n), after=n) for n in found.chain[1:])
        require(not changed, "its input is changed in place later")
        inner = {input_qparams(link) for link in found.chain if op_name(link) == "dequantize"}
        exact = not inner or (inner == {input_qparams(source)} and None not in inner)
        require(exact and op_name(found.chain[-1]) != "dequantize", "it requantizes on the way")
        row_major = value(source).is_contiguous() and value(result).is_contiguous()
        require(row_major or not program.is_edge, "it is not in row-major order")

    def replace(self, found: Rearrangement, edit: Editor) -> None:
        x, result, qparams = found.source, found.chain[0], input_qparams(found.source)
        for sizes, order in found.steps:
            x = edit.requantize(edit.reshape(x, _literal(sizes)), qparams)
            x = edit.requantize(edit.permute(x, order), qparams)
        x = edit.reshape(x, _literal(shape(result)))
        if edit.program.is_written(result):  # The reshapes may all be views of the source.
            x = edit.call(torch.ops.aten.clone.default, x)
        edit.substitute(result, x)


def _steps(sizes: list[Any], order: list[int]) -> Iterator[Step]:
    """Steps of rank 5 or less that together permute a tensor of these sizes."""
    while True:
        sizes, order = _merged(sizes, order)
        if len(order) <= _HIGHEST_RANK:
            yield from [(sizes, order)] if len(order) > 1 else []
            return
        # Move the first misplaced axis to its place, past the axes that are in its way.
        place, axis = next(pair for pair in enumerate(order) if pair[0] != pair[1])
        axes = range(len(order))
        groups = axes[:place], axes[place:axis], [axis], axes[axis + 1 :]
        yield [math.prod(sizes[a] for a in group) for group in groups], (0, 2, 1, 3)
        moved = [*groups[0], axis, *groups[1], *groups[3]]
        sizes, order = [sizes[a] for a in moved], [moved.index(a) for a in order]


def _merged(sizes: list[Any], order: list[int]) -> tuple[list[Any], list[int]]:
    """The same permutation without axes of size 1, and with neighbours that stay so as one."""
    kept = [axis for axis, size in enumerate(sizes) if not same_size(size, 1)]
    runs: list[list[int]] = []
    for axis in (axis for axis in order if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    in_source = sorted(runs)
    return (
        [math.prod(sizes[axis] for axis in run) for run in in_source],
        [in_source.index(run) for run in runs],
    )


def _literal(sizes: Sequence[Any]) -> list[int]:
    return [int(size) if is_static(size) else -1 for size in sizes]
