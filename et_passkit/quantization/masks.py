"""Make the masks that ``core.bound_masks`` marked as shallow as the calibration data allow."""

from __future__ import annotations

import math
import warnings
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from et_passkit.contracts.errors import PasskitWarning
from et_passkit.engine import Program, is_tensor, op_name, users, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.provenance import locate
from et_passkit.passes.attention_masks import (
    BOUND_WHEN_CALIBRATING,
    HIDING,
    Fill,
    MaskedSoftmax,
    built_from,
    is_template_for,
)
from et_passkit.quantization.calibration import Call
from et_passkit.verification.interpreter import Semantics, node_values
from et_passkit.verification.samples import EXAMPLE, Sample

_LEAK = 1 / 512  # The weight that hidden scores may get together: half a step of 8 bits.
_HEADROOM = 1.25  # For scores that spread further than in the batch that was measured.


class MarkedMasks:
    """The marked masks of a module, and the depth that hides the scores of one call."""

    def __init__(self, module: GraphModule, call: Call) -> None:
        self._program = program = Program(module)
        marked = [
            MaskedSoftmax.marked(node, program)
            for node in program.graph.nodes
            if BOUND_WHEN_CALIBRATING in node.meta
        ]
        self._builders = _builders(marked)
        sample = Sample(EXAMPLE, tuple(pytree.tree_leaves(call)), {})
        self._values = node_values(program, Semantics(), sample) if marked else {}
        self._inputs = program.user_inputs()
        self._values |= dict(zip(self._inputs, sample.values, strict=True))
        self._depth = max(map(self._depth_for, marked), default=math.inf)
        added = (step for softmax in marked for step in softmax.steps if isinstance(step, Node))
        # The masks that have hidden nothing so far, each with the inputs that could change that.
        idle = (mask for mask in added if not self._read(mask).any())
        self._idle = {mask: _ancestors(mask) & {*filter(is_tensor, self._inputs)} for mask in idle}

    def bound_constants(self) -> None:
        """Change the module's numbers and weights, which must be its own."""
        for node in self._builders:
            if node.op == "get_attr":
                stored = self._program.stored(node)
                stored.data = self._raised(stored.detach())
            elif op_name(node) == "mul" and self._scales_a_switch(node):
                switch, factor = node.args
                node.args = switch, min(max(factor, -self._depth), self._depth)  # type: ignore[type-var]
            elif op_name(node) in ("masked_fill", "where", "full", "full_like", "scalar_tensor"):
                node.args = tuple(map(self._raised, node.args))
        self._program.module.recompile()

    def bounded(self, call: Call) -> Call:
        """A batch for the observers. Later, quantizing an input saturates it at the same depth."""
        leaves, tree = pytree.tree_flatten(call)
        pairs = list(zip(self._inputs, leaves, strict=True))
        watched = set[Node]().union(*self._idle.values())
        varied = {n for n, item in pairs if n in watched and not item.equal(self._values[n])}
        self._idle = {
            mask: given for mask, given in self._idle.items() if given and not given & varied
        }
        raised = [self._raised(item) if node in self._builders else item for node, item in pairs]
        return pytree.tree_unflatten(raised, tree)

    def warn_of_idle_masks(self) -> None:
        if self._idle:
            place = locate(mask := next(iter(self._idle))) or mask.name
            warnings.warn(
                f"The attention mask at {place} hides nothing in the calibration data, so its "
                "scale cannot hide anything later. Calibrate on a batch with padding too.",
                PasskitWarning,
                stacklevel=2,
            )

    def _raised(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            return item.where(item > HIDING, item.clamp(min=-self._depth))
        return max(item, -self._depth) if isinstance(item, float | int) and item <= HIDING else item

    def _scales_a_switch(self, product: Node) -> bool:
        """As in ``(1 - keep) * -1e9``, or ``(keep - 1) * 1e9``."""
        switch, factor = product.args
        if not (isinstance(switch, Node) and isinstance(factor, float | int)):
            return False
        seen = self._read(switch) * math.copysign(1, factor)
        return abs(factor) >= -HIDING and bool(((seen == 0) | (seen == -1)).all())

    def _depth_for(self, softmax: MaskedSoftmax) -> float:
        scores = softmax.scores(*map(self._read, softmax.operands))
        for added in (self._read(step) for step in softmax.steps if isinstance(step, Node)):
            if added.max() <= HIDING:  # It is an offset, or this batch shows nothing.
                return math.inf
            scores = scores + added.where(added > HIDING, 0)
        spread = float((scores.amax(softmax.dim) - scores.amin(softmax.dim)).max())
        # A fill is no offset: it must lie below the scores themselves.
        is_filled = any(isinstance(step, Fill) for step in softmax.steps)
        reach = max(spread, -float(scores.min()) * is_filled)
        return _HEADROOM * reach + math.log(scores.shape[softmax.dim] / _LEAK)

    def _read(self, node: Node) -> Tensor:
        return self._values[node] if node in self._values else self._program.stored(node).detach()


def _builders(marked: list[MaskedSoftmax]) -> set[Node]:
    """The nodes that only ever feed these masks."""
    regions = {node for softmax in marked for node in softmax.region}
    masks = [step for softmax in marked for step in softmax.steps if isinstance(step, Node)]
    operands = (source for node in regions for source in filter(is_tensor, node.all_input_nodes))
    masks += [source for source in operands if value(source).numel() == 1]
    found = set(regions)
    for node in sorted({n for mask in masks for n in built_from(mask) or ()}, reverse=True):
        if is_tensor(node) and value(node).is_floating_point() and found.issuperset(users(node)):
            found.add(node)
    return found


def _ancestors(node: Node) -> set[Node]:
    """The nodes whose values a node depends on, and itself."""
    found, pending = {node}, [node]
    while pending:
        if not is_template_for(later := pending.pop()):
            pending += set(later.all_input_nodes) - found
            found.update(later.all_input_nodes)
    return found
