"""``core.bound_masks``"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    is_static,
    op_name,
    require,
    shape,
    value,
)
from et_passkit.engine.aliasing import bases, written
from et_passkit.passes.attention_masks import (
    ATTENTION,
    BOUND_WHEN_CALIBRATING,
    HIDES_WHERE_TRUE,
    HIDING,
    Fill,
    MaskedSoftmax,
)

_ABSOLUTE = -1e20  # No score that is meant as a number makes up for this.


@dataclass(frozen=True)
class Masks:
    """The steps before a softmax, sorted by kind.

    Attributes:
        fixed: The sum of the constant masks.
        biases: Constants that hide nothing.
        fills: Those whose condition is known only at run time.
        is_open: Whether something is added whose values are known only at run time.
    """

    softmax: MaskedSoftmax
    fixed: Tensor | None
    biases: list[Node]
    fills: list[Fill]
    is_open: bool

    @property
    def are_absolute(self) -> bool:
        """Whether each position is either kept, or hidden whatever its score."""
        depths = [fill.value for fill in self.fills]
        if self.fixed is not None:
            depths.append(float(self.fixed[self.fixed <= HIDING].max()))
            # In a row that is wholly hidden, the softmax prefers the least hidden.
            best = self.fixed.amax(self.softmax.dim, keepdim=True)
            if ((best <= HIDING) & (self.fixed != best)).any():
                return False
        return not self.is_open and max(depths) <= (_ABSOLUTE if len(depths) == 1 else -math.inf)


@dataclass(frozen=True)
class BoundMasks(Rewrite[Masks]):
    """A mask's depth would set the scale of the scores, and leave them no bits.

        softmax(s + mask)  ->  softmax((s - min(s) + margin) * keep) * keep

    Hidden scores lie just below their row's least, so together they take ``leak`` of the weight at
    most, whatever the scores. A mask through which a high score can show, such as -100, or one
    whose values are an input, stays as it is. It is marked for `lower` to bound as it calibrates.

    Attributes:
        expands_attention: False for a backend that runs a whole attention in float.

    A row that is wholly hidden gives zeros under a boolean or -inf, where a plain softmax would
    give NaN. Under a finite mask it gives equal weights, as before.
    """

    leak: float = 1e-3
    expands_attention: bool = True

    anchors = ("softmax", ATTENTION)
    verb = "bounded"

    def match(self, node: Node, program: Program) -> Masks | None:
        softmax, args = MaskedSoftmax.at(node, program), arguments(node)
        is_marked = BOUND_WHEN_CALIBRATING in (softmax.masked or node).meta
        if is_marked or not (softmax.steps or args.get("is_causal")):
            return None
        require(is_static(*shape(node), *shape(softmax.operands[-1])), "its sizes are dynamic")
        fixed, biases, fills, is_open = None, [], [], False
        if args.get("is_causal"):
            sizes = (int(shape(args[name])[-2]) for name in ("query", "key"))
            fixed = torch.full(tuple(sizes), -math.inf).triu(1)
        for step in softmax.steps:
            known = program.constant(step.condition if isinstance(step, Fill) else step)
            so_far = torch.zeros(()) if fixed is None else fixed
            if known is None:
                fills += [step] if isinstance(step, Fill) else []
                is_open |= not isinstance(step, Fill)
            elif isinstance(step, Fill):
                fixed = torch.where(known == step.hides_where, step.value, so_far)
            elif (known <= HIDING).any():
                fixed = so_far + known
            else:
                biases.append(step)
        if fixed is not None:
            fixed = _with_axis(fixed, softmax.dim) if (fixed <= HIDING).any() else None
        is_spared = op_name(node) == ATTENTION and not self.expands_attention
        if not is_open and (is_spared or (fixed is None and not fills)):
            return None
        return Masks(softmax, fixed, biases, fills, is_open)

    def check(self, masks: Masks, program: Program) -> None:
        node = masks.softmax.node
        require(not program.in_branch(node), "a branch cannot own weights")
        require(not arguments(node).get("dropout_p"), "it drops out")
        require(value(node).dtype == value(masks.softmax.source).dtype, "it changes the dtype")
        first = masks.softmax.region[0]
        steps = [s.condition if isinstance(s, Fill) else s for s in masks.softmax.steps]
        is_changed = any(program.is_written(step, after=first) for step in steps)
        require(not is_changed, "its mask is changed in place")
        if source := next(iter(written(first)), None):
            is_own = source.op == "call_function" and bases(source) == [source]
            require(is_own, "it masks, in place, scores that are kept elsewhere")

    def replace(self, masks: Masks, edit: Editor) -> None:
        softmax = masks.softmax
        if not masks.are_absolute:
            if not _added_instead_of_filled(softmax, edit):
                edit.annotate(softmax.masked or softmax.node, BOUND_WHEN_CALIBRATING, softmax.dim)
            return
        conditions = [fill.condition for fill in masks.fills]
        for fill in (fill for fill in masks.fills if fill.hides_where):
            edit.annotate(fill.condition, HIDES_WHERE_TRUE, True)
        weights = edit.emit(_bounded(masks), softmax.operands, masks.biases, conditions, self.leak)
        if softmax.source is softmax.node:
            values = arguments(softmax.node)["value"]
            result = edit.emit(lambda p, v: p @ softmax.for_each_head(v), weights, values)
        elif shape(weights) != shape(softmax.node):
            result = edit.reshape(weights, shape(softmax.node))
        else:
            result = weights
        edit.substitute(softmax.node, result, softmax.region)


def _added_instead_of_filled(softmax: MaskedSoftmax, edit: Editor) -> bool:
    """Not every chip can select. The next sweep meets the sum that this leaves."""
    fill, node = softmax.steps[0], softmax.region[0]
    if not isinstance(fill, Fill) or math.isinf(fill.value):
        return False
    edit, dtype = edit.before(node), value(node).dtype
    if (known := edit.program.constant(fill.condition)) is None:
        keep = edit.emit(_keep, fill, fill.condition, dtype)
        added = edit.emit(lambda keep: (keep - 1.0) * -fill.value, keep)
    else:
        keep = _keep(fill, known, dtype)
        added = (1 - keep) * fill.value
    blend = edit.emit(lambda scores, a, b: scores * a + b, softmax.source, keep, added)
    edit.substitute(node, blend, [node])
    return True


def _keep(fill: Fill, condition: Tensor, dtype: torch.dtype) -> Tensor:
    """1 where a score is kept, else 0. The U55 has no logic, so the sign turns among floats."""
    return condition.to(dtype) * -1.0 + 1.0 if fill.hides_where else condition.to(dtype)


def _with_axis(mask: Tensor, dim: int) -> Tensor:
    """``dim`` counts from the end, where a mask that is broadcast may lack it."""
    return mask[(None,) * (-dim - mask.dim())] if mask.dim() < -dim else mask


def _bounded(masks: Masks) -> functools.partial[Tensor]:
    """The softmax's stand-in, with its weights."""
    softmax, fixed, dtype = masks.softmax, masks.fixed, value(masks.softmax.node).dtype
    if fixed is None:
        return functools.partial(_weights, masks, None, None, None)
    is_kept = fixed > HIDING
    bias = fixed.where(is_kept, 0).to(dtype)
    is_shown = is_kept | (fixed.isfinite() & ~is_kept.any(softmax.dim, keepdim=True))
    keep = is_kept.to(dtype)
    show = keep if is_shown.equal(is_kept) else is_shown.to(dtype)
    return functools.partial(_weights, masks, bias if bias.any() else None, keep, show)


def _weights(
    masks: Masks,
    bias: Tensor | None,
    keep: Tensor | None,
    show: Tensor | None,
    operands: list[Tensor],
    biases: list[Tensor],
    conditions: list[Tensor],
    leak: float,
) -> Tensor:
    """A row that is wholly hidden gives zeros under -inf, and equal weights under a finite mask."""
    dim = masks.softmax.dim
    scores = masks.softmax.scores(*operands)
    for term in biases if bias is None else [*biases, bias]:
        scores = scores + term
    for fill, condition in zip(masks.fills, conditions, strict=True):
        own = _keep(fill, condition, scores.dtype)
        keep = show = own if keep is None else keep * own
        if fill.value > -math.inf:
            show = keep + (_with_axis(keep, dim).amax(dim, keepdim=True) * -1.0 + 1.0)
    assert keep is not None and show is not None
    margin = math.log(scores.shape[dim] / leak)
    lifted = scores + (margin - scores.amin(dim, keepdim=True))
    return (lifted * keep).softmax(dim) * show
