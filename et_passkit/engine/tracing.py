"""Trace a function of tensors into a small graph, in the dialect of the program it is for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import aliasing, internals
from et_passkit.engine.internals import FakeTensorMode, OpOverload, pytree
from et_passkit.engine.ops import op_name, operand, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import settled


@dataclass(frozen=True)
class Traced:
    """``operands`` maps the module's placeholders to the nodes that they stand for."""

    module: GraphModule
    operands: dict[Node, Node]
    has_several_results: bool


def trace(
    function: Callable[..., Any],
    operands: tuple[Any, ...],
    program: Program,
    mode: FakeTensorMode,
    kept_whole: Collection[OpOverload],
) -> Traced:
    """For ATen, the operators that export would record. For edge, functional Core ATen."""
    leaves, tree = pytree.tree_flatten(operands)
    nodes = list(dict.fromkeys(leaf for leaf in leaves if isinstance(leaf, Node)))
    returned = []

    def flat(*fakes: Any) -> list[Any]:
        known = dict(zip(nodes, fakes, strict=True))
        given = [known[leaf] if isinstance(leaf, Node) else leaf for leaf in leaves]
        returned.append(function(*pytree.tree_unflatten(given, tree)))
        results = pytree.tree_leaves(returned[0])
        if not results or not all(isinstance(result, torch.Tensor) for result in results):
            raise PasskitError(
                f"the function given to emit returned {returned[0]!r}; return tensors"
            )
        return results

    def fresh() -> list[Any]:
        return [_fresh(value(node), mode) for node in nodes]

    module = internals.trace_aten(flat, fresh(), mode)
    _tidy(module)
    if Program(module).mutated:
        raise PasskitError("the function given to emit changes an operand in place; use a copy")
    if program.is_edge:
        module = internals.trace_core_aten(module, fresh(), mode, kept_whole)
        _tidy(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    several = not isinstance(returned[0], torch.Tensor)
    return Traced(module, dict(zip(placeholders, nodes, strict=True)), several)


def _fresh(fake: Any, mode: FakeTensorMode) -> Any:
    """The tracer knows tensors by identity, and an in-place operator shares its operand's."""
    if not isinstance(fake, torch.Tensor):
        return fake
    with mode:
        return torch.empty_strided(settled(fake.shape), settled(fake.stride()), dtype=fake.dtype)


def _tidy(module: GraphModule) -> None:
    """Drop what only tracing needed: copies of literal tensors, and sizes that nothing uses."""
    graph, program = module.graph, Program(module)
    for node in reversed(graph.nodes):
        if op_name(node) in ("clone", "alias") and _is_literal(node, program):
            node.replace_all_uses_with(operand(node))
        is_pure = node.op in ("call_function", "get_attr") and not aliasing.written(node)
        if is_pure and not node.users:
            graph.erase_node(node)
    module.recompile()


def _is_literal(copy: Node, program: Program) -> bool:
    """``torch.tensor(...)`` is traced as a constant and a fresh copy of it."""
    is_lift = copy.target in (
        torch.ops.aten.lift_fresh_copy.default,
        torch.ops.aten.detach_.default,
    )
    return is_lift and not program.is_written(copy)
