"""Count a graph's work, for what a vendor's figures do not tell."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import arguments, op_name, operand, passes_on, readers
from et_passkit.engine.program import Program
from et_passkit.precision.groups import WIDE_COST, Group, computes_floats
from et_passkit.precision.moves import Conversions
from et_passkit.toolchain.parts import CostModel, Estimate, LoweredMethod, OperatorCost
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager

UNIT = "weighted operations"
_ELEMENT_COST = 32  # In multiplications, of which an NPU does that many for each element written.


class Operations(CostModel):
    """Our count, for any target. It knows nothing of the chip, or of the layers' widths."""

    def estimate(self, method: LoweredMethod) -> Estimate | None:
        assert method.source is not None
        inputs = pytree.tree_leaves(method.source.example_inputs)
        costs = Counts(Program(method.source), inputs, is_wide=False).costs
        return Estimate(sum(cost.value for cost in costs), UNIT, operators=costs)


class Counts:
    """The elements that each node writes in one call, and its multiplications."""

    def __init__(self, unfolded: Program, batch: Sequence[Any], is_wide: bool) -> None:
        self._elements: dict[Node, int] = {}
        self._width = WIDE_COST if is_wide else 1
        self.costs: list[OperatorCost] = []

        def count(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
            is_work = computes_floats(node) and not passes_on(node) and isinstance(result, Tensor)
            if is_work and not unfolded.is_constant(node):
                each = _ELEMENT_COST
                if op_name(node) == "convolution":
                    each += operands[arguments(node)["weight"]][0].numel()
                elif op_name(node) in ("linear", "matmul", "mm", "bmm"):
                    each += operands[operand(node)].shape[-1]
                self._elements[node] = result.numel()
                self.costs.append(OperatorCost(node, result.numel() * each * self._width))
            return result

        Eager(unfolded, Semantics(hooks=(count,)))(batch)

    def conversions(self, groups: Sequence[Group], total: float, widens: bool) -> Conversions:
        """In the unit in which the whole graph costs ``total``."""
        each = _ELEMENT_COST * self._width * total / max(sum(c.value for c in self.costs), 1)
        group_of = {node: group for group in groups for node in group.nodes}
        found: dict[tuple[Group, Group], float] = defaultdict(float)
        for node, elements in self._elements.items():
            own, theirs = group_of.get(node), map(group_of.get, readers(node))
            others = [group for group in dict.fromkeys(theirs) if group and group is not own]
            is_free = widens and op_name(node) in ("linear", "convolution")
            for other in others:
                if own and not is_free:  # Readers of one width share a conversion.
                    found[own, other] += elements * each / len(others)
                    found[other, own] += elements * each / len(others)
        return found
