"""Run one graph node by node, with the backend's semantics and whatever watches or disturbs it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from et_passkit.contracts.errors import one_line
from et_passkit.engine.branches import BranchInterpreter
from et_passkit.engine.ops import op_name, spelling
from et_passkit.engine.process import writing_in_order
from et_passkit.verification.quick import Tables, quick_kernel

_WRITES_BY_INDEX = "index_put", "index_copy"  # A probe's indices repeat.

Kernel = Callable[[Node, Any, Any], Any]
"""``kernel(node, args, kwargs)`` computes a call in PyTorch's place, or gives NotImplemented."""
Hook = Callable[[Node, Mapping[Node, Any], Any], Any]
"""``hook(node, operands, value)`` gives the value that a call is to have instead."""
Tap = Callable[[Any], Any]
"""Is shown one operand just before its user runs, and gives the value to use."""

# A generated input may turn into a size, as in zeros(x.max().item()), and exhaust the memory.
_LARGEST_COMPUTED_INTEGER = 2**24


class CannotRun(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


class NoKernel(CannotRun):
    """PyTorch cannot compute an operator on the CPU, which is no fault of the program."""


class EndlessLoop(CannotRun):
    """A loop went past its limit."""


@dataclass(frozen=True)
class Semantics:
    """How nodes are run. The first kernel that takes a node computes it; then each hook applies.

    Attributes:
        taps: By user, then by operand.
        skips_observers: A called module is taken for an observer, which passes its operand on.
        left_out: Nodes that are not run, each with the earlier one that stands for it, if any.
        tables: Keeps large dequantized weights from run to run.
    """

    kernels: tuple[Kernel, ...] = ()
    hooks: tuple[Hook, ...] = ()
    taps: Mapping[Node, Mapping[Node, Tap]] = field(default_factory=dict)
    skips_observers: bool = False
    left_out: Mapping[Node, Node | None] = field(default_factory=dict)
    tables: Tables | None = None

    def with_kernel(self, kernel: Kernel) -> Semantics:
        return replace(self, kernels=(*self.kernels, kernel))

    def with_hook(self, hook: Hook) -> Semantics:
        return replace(self, hooks=(*self.hooks, hook))


@dataclass
class Budget:
    """The iterations that all loops of a run may take together, and those that they have taken."""

    limit: int
    is_generated: bool
    spent: int = 0


class Evaluator(BranchInterpreter):
    """``state`` overrides the root module's attributes. Every failure is a `CannotRun`."""

    def __init__(
        self, module: GraphModule, semantics: Semantics, state: Mapping[str, Any], budget: Budget
    ) -> None:
        super().__init__(module)
        self._root, self._semantics, self._state, self._budget = module, semantics, state, budget
        self._stand_ins: dict[Node | None, Any] = dict.fromkeys(semantics.left_out.values())

    def run_node(self, node: Node) -> Any:
        if node in self._semantics.left_out:
            return self._stand_ins[self._semantics.left_out[node]]
        result = self._value_of(node)
        if node in self._stand_ins:
            self._stand_ins[node] = result
        return result

    def _value_of(self, node: Node) -> Any:
        if node.op == "placeholder":
            return next(self.args_iter)
        if node.op == "output":
            return map_arg(node.args[0], self.env.__getitem__)
        if node.op == "get_attr":
            held = self._state.get(str(node.target)) if self.module is self._root else None
            return held if isinstance(held, torch.Tensor) else self.get_attr(node.target, (), {})
        if node.op == "call_module" and node.target == "_guards_fn":
            return None
        if node.op == "call_module" and self._semantics.skips_observers:
            return self.env[node.all_input_nodes[0]]
        if node.op != "call_function":
            raise CannotRun(node, f"{node.name} calls a module or method, which may hold state")
        try:
            return self._call(node)
        except CannotRun:
            raise
        except Exception as error:
            kind = NoKernel if _lacks_kernel(error) else CannotRun
            problem = "has no CPU kernel" if kind is NoKernel else "cannot run"
            reason = f"{spelling(node)} at {node.name} {problem} ({one_line(error)[:200]})"
            raise kind(node, reason) from error

    def _call(self, node: Node) -> Any:
        operands: Mapping[Node, Any] = self.env
        if taps := self._semantics.taps.get(node):
            operands = ChainMap({n: tap(self.env[n]) for n, tap in taps.items()}, self.env)
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        if node.target is torch.ops.higher_order.while_loop:
            args = (self._counted(node, args[0]), *args[1:])
        tables = self._semantics.tables
        for kernel in (*self._semantics.kernels, tables.kernel if tables else quick_kernel):
            if (result := kernel(node, args, kwargs)) is not NotImplemented:
                break
        else:
            with writing_in_order() if op_name(node) in _WRITES_BY_INDEX else nullcontext():
                result = self.call_function(node.target, args, kwargs)
        if self._budget.is_generated and _is_huge_item(node, result):
            raise CannotRun(node, f"{node.name} is {result}, which could exhaust the memory")
        for hook in self._semantics.hooks:
            result = hook(node, operands, result)
        return result

    def _counted(self, loop: Node, condition: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*carried: Any) -> Any:
            self._budget.spent += 1
            if self._budget.spent > self._budget.limit:
                reason = f"the loop {loop.name} does not end in {self._budget.limit:,} iterations"
                raise EndlessLoop(loop, reason)
            return condition(*carried)

        return counted


def _lacks_kernel(error: Exception) -> bool:
    """The dispatcher raises the first. ``torch.library.custom_op`` has only its wording."""
    return isinstance(error, NotImplementedError) or "does not have a kernel" in str(error)


def _is_huge_item(node: Node, result: Any) -> bool:
    is_huge = isinstance(result, int | float) and abs(result) > _LARGEST_COMPUTED_INTEGER
    return is_huge and op_name(node) in ("item", "_local_scalar_dense")
