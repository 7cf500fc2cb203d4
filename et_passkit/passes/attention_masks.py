"""Find the masks that stand between attention's scores and its softmax."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import (
    MOVEMENTS,
    Program,
    arguments,
    is_pointwise,
    is_tensor,
    normalize_axis,
    only_user,
    op_name,
    operand,
    same_shape,
    same_size,
    shape,
    value,
)
from et_passkit.engine.ops import RESHAPES

ATTENTION = "scaled_dot_product_attention"
HIDING = -50.0
"""A score that is pushed down this far is meant to be hidden. Swin, the mildest, uses -100."""
BOUND_WHEN_CALIBRATING = "et_passkit.bound_mask"
"""The key of ``node.meta`` on masked scores, or an attention, whose masks calibration is to make
shallower. It holds the softmax's dim, since a later pass may expand the softmax itself."""
HIDES_WHERE_TRUE = "et_passkit.hides_where_true"
"""The key on a mask of booleans. If calibration never saw it true, its cast would have no range."""

_BUILD_MASKS = MOVEMENTS | frozenset(
    "expand expand_as repeat to type_as tril triu index rsub full ones zeros arange scalar_tensor "
    "full_like ones_like zeros_like new_full new_ones new_zeros".split()
)


@dataclass(frozen=True)
class Fill:
    """Scores are replaced by ``value`` where ``condition`` is ``hides_where``."""

    condition: Node
    hides_where: bool
    value: float

    @classmethod
    def of(cls, condition: Node, hides_where: bool, filler: float) -> Fill:
        while op_name(condition) in ("bitwise_not", "logical_not", "__invert__"):
            if value(operand(condition)).dtype != torch.bool:
                break
            condition, hides_where = operand(condition), not hides_where
        return cls(condition, hides_where, filler)


@dataclass
class MaskedSoftmax:
    """``softmax(scores)`` after some ``steps``: each adds a node, or is a fill.

    Attributes:
        source: What gives the scores: a value, a ``baddbmm`` but for its addend, or the attention.
        region: The nodes from the first step to the softmax.
        masked: The result of the last step, unless that is inside an attention.
    """

    node: Node
    source: Node
    dim: int = -1
    steps: list[Node | Fill] = field(default_factory=list)
    region: list[Node] = field(default_factory=list)
    masked: Node | None = None

    @classmethod
    def at(cls, node: Node, program: Program) -> MaskedSoftmax:
        args = arguments(node)
        if op_name(node) == ATTENTION:
            mask = args["attn_mask"]
            is_boolean = mask is not None and value(mask).dtype == torch.bool
            step = Fill.of(mask, False, -torch.inf) if is_boolean else mask
            return cls(node, node, steps=[step] * (mask is not None), region=[node])
        rank = len(shape(node))
        found = cls(node, args["input"], normalize_axis(args["dim"], rank or 1) - rank, [], [node])
        while found._is_private and found._keeps_rows:
            found._step_back(operand(found.source))
        found.masked = found.source
        return found.with_steps(program)

    @classmethod
    def marked(cls, node: Node, program: Program) -> MaskedSoftmax:
        """The part up to a node with `BOUND_WHEN_CALIBRATING`."""
        if op_name(node) == ATTENTION:
            return cls.at(node, program)
        return cls(node, node, node.meta[BOUND_WHEN_CALIBRATING]).with_steps(program)

    def with_steps(self, program: Program) -> MaskedSoftmax:
        """Walk back from ``source`` for as long as there are masks."""
        while self._is_private and (step := _step(self.source, program)):
            self.steps.insert(0, step[1])
            self._step_back(step[0])
            if self.source is self.region[0]:
                break
        return self

    @property
    def operands(self) -> list[Node]:
        """What `scores` takes."""
        names = {ATTENTION: ("query", "key"), "baddbmm": ("batch1", "batch2")}
        if not self._is_product:
            return [self.source]
        return [arguments(self.source)[name] for name in names[op_name(self.source)]]

    def scores(self, *operands: torch.Tensor) -> torch.Tensor:
        if not self._is_product:
            return operands[0]
        left, right = operands
        if op_name(self.source) == "baddbmm":
            return left @ right
        scale = arguments(self.source)["scale"]
        scale = left.shape[-1] ** -0.5 if scale is None else scale
        return left * scale @ self.for_each_head(right).transpose(-2, -1)

    def for_each_head(self, shared: torch.Tensor) -> torch.Tensor:
        """Keys or values, repeated for the query heads of their group."""
        if not arguments(self.node)["enable_gqa"]:
            return shared
        *outer, groups, length, depth = shared.shape
        repeats = shape(self.node)[-3] // groups
        return torch.cat([shared] * repeats, -2).reshape(*outer, -1, length, depth)

    @property
    def _is_product(self) -> bool:
        return self.source in self.region

    @property
    def _is_private(self) -> bool:
        return not self.region or only_user(self.source) is self.region[0]

    @property
    def _keeps_rows(self) -> bool:
        name = op_name(self.source)
        if name not in RESHAPES | {"to", "clone"}:
            return False
        old, new = value(operand(self.source)), value(self.source)
        is_row_kept = self.dim == -1 and old.dim() and same_size(old.shape[-1], new.shape[-1])
        return old.dtype == new.dtype and bool(name not in RESHAPES or is_row_kept)

    def _step_back(self, earlier: Node) -> None:
        self.region.insert(0, self.source)
        self.source = earlier


def built_from(mask: Node) -> list[Node] | None:
    """The nodes that build a mask from inputs and constants. None if a layer has a part in it."""
    seen, pending = {mask}, [mask]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and is_tensor(node):
            if op_name(node) not in _BUILD_MASKS and not is_pointwise(node):
                return None
            floats = (n for n in node.all_input_nodes if _carries_floats(n, node))
            fresh = [source for source in floats if source not in seen]
            seen.update(fresh)
            pending += fresh
    return sorted(seen)


def is_template_for(user: Node) -> bool:
    """Whether a node takes only a shape or a dtype from its operands."""
    return op_name(user).endswith("_like") or op_name(user).startswith("new_")


def _carries_floats(source: Node, user: Node) -> bool:
    """Wherever booleans, integers or a shape came from, they bring no huge value along."""
    return is_tensor(source) and value(source).is_floating_point() and not is_template_for(user)


def _step(node: Node, program: Program) -> tuple[Node, Node | Fill] | None:
    """The scores before a node, and what it does to them."""
    name, args = op_name(node), arguments(node)
    if name == "baddbmm" and args["alpha"] == args["beta"] == 1:
        return node, args["input"]
    if name == "add" and args.get("alpha", 1) == 1 and all(map(is_tensor, node.args[:2])):
        for scores, added in (node.args[:2], node.args[1::-1]):
            assert isinstance(scores, Node) and isinstance(added, Node)
            is_mask = program.is_constant(added) or built_from(added) is not None
            if is_mask and _is_like(scores, node) and not program.is_constant(scores):
                return scores, added
    choices: list[tuple[Any, Any, Any, bool]] = []
    if name == "masked_fill":
        choices = [(args["input"], args["value"], args["mask"], True)]
    elif name == "where" and len(args) == 3:
        condition, first, second = args.values()
        choices = [(first, second, condition, False), (second, first, condition, True)]
    for scores, filler, condition, hides_where in choices:
        number = program.constant(filler) if isinstance(filler, Node) else torch.tensor(filler)
        hides = number is not None and number.numel() == 1 and number <= HIDING
        if number is not None and hides and _is_like(scores, node):
            return scores, Fill.of(condition, hides_where, float(number))
    return None


def _is_like(scores: Any, result: Node) -> bool:
    is_same_type = is_tensor(scores) and value(scores).dtype == value(result).dtype
    return is_same_type and same_shape(shape(scores), shape(result))
