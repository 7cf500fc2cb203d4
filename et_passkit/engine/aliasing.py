"""Which nodes may share memory, and which write to it.

A captured ATen graph has views and in-place operators. An edge graph looks functional, but the
runtime turns ``view_copy`` back into a view and writes mutated state back, so both need this.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from et_passkit.engine import internals
from et_passkit.engine.branches import bodies
from et_passkit.engine.ops import arguments, is_tensor, only_user, op_name, operand, spelling, value

_VIEW_OR_COPY = frozenset({"reshape", "contiguous", "flatten", "to", "type_as"})
_UNDECLARED_VIEWS = frozenset(
    "getitem view alias dropout feature_dropout alpha_dropout feature_alpha_dropout "
    "einsum atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid sum_to_size".split()
)
_RUNTIME_VIEWS = ("select", "slice", "squeeze", "unsqueeze")
_NORMS = ("batch_norm", "instance_norm")
_TRANSPARENT_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def viewed(node: Node) -> list[Node]:
    """The operands whose memory a node's result may be."""
    if node.op != "call_function":
        return []
    name = op_name(node)
    if name in _TRANSPARENT_REGIONS:
        return [source for source in node.all_input_nodes if is_tensor(source)]
    if spelling(node) in _VIEW_OR_COPY:
        return [operand(node)] if returns_its_operand(node) else []
    if name in _UNDECLARED_VIEWS:
        return [source for source in node.all_input_nodes if not _is_scalar(source)]
    if _declares_alias(node.target) or name in _RUNTIME_VIEWS:
        return node.all_input_nodes[:1]
    return []


def written(node: Node) -> list[Node]:
    """The operands that a node changes in place."""
    if node.op != "call_function":
        return []
    name = op_name(node)
    if name in _TRANSPARENT_REGIONS:
        return viewed(node) if any(writers(body.graph) for body in bodies(node)) else []
    if name in _NORMS:
        args = arguments(node)
        learning = args.get("training") or args.get("use_input_stats")
        statistics = (args.get("running_mean"), args.get("running_var"))
        return [statistic for statistic in statistics if learning and statistic is not None]
    found: list[Node] = []
    if keys := _written_parameters(node.target):
        map_arg([arguments(node)[key] for key in keys], found.append)
    return found


def writers(graph: Graph) -> list[Node]:
    """The nodes that change an operand in place."""
    suspects = (*_TRANSPARENT_REGIONS, *_NORMS)
    found: list[Node] = []
    for target in internals.called_targets(graph):
        nodes = graph.find_nodes(op="call_function", target=target)
        if _written_parameters(target) or op_name(nodes[0]) in suspects:
            found += filter(written, nodes)
    return found


def views(*nodes: Node) -> Iterator[Node]:
    """The nodes and everything derived from them that may share their memory."""
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for user in node.users:
            if user not in seen and node in viewed(user):
                seen.add(user)
                pending.append(user)


def bases(*nodes: Node) -> list[Node]:
    """The nodes that own the memory which these may share."""
    seen, pending, found = set(nodes), list(nodes), []
    while pending:
        node = pending.pop()
        sources = viewed(node)
        if not sources:
            found.append(node)
        pending += [source for source in sources if source not in seen]
        seen.update(sources)
    return found


def is_only_for(node: Node, user: Node) -> bool:
    """Whether no one else would see ``user`` write to ``node``: it is no input, state or view."""
    return node.op == "call_function" and not viewed(node) and only_user(node) is user


def writes_to(nodes: Iterator[Node]) -> Iterator[Node]:
    """The in-place operators that write to any of these nodes."""
    return (user for node in nodes for user in node.users if node in written(user))


def is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)


def _is_scalar(node: Node) -> bool:
    return isinstance(value(node), int | float | torch.SymInt | torch.SymFloat | torch.SymBool)


def returns_its_operand(node: Node) -> bool:
    """Strides decide whether some operators copy, so ask the fake tensors."""
    source = value(operand(node))
    if not isinstance(source, internals.FakeTensor):
        return True
    args, kwargs = map_arg((node.args, node.kwargs), value)
    result = internals.call_on_fakes(node.target, args, kwargs, source.fake_mode)
    parts = internals.pytree.tree_leaves(result)
    return all(part.untyped_storage() is source.untyped_storage() for part in parts)


@functools.cache
def _declares_alias(target: Any) -> bool:
    op = internals.aten_op(target)
    return op is not None and any(result.alias_info for result in internals.schema(op).returns)


@functools.cache
def _written_parameters(target: Any) -> list[str]:
    op = internals.aten_op(target)
    if op is None or op is torch.ops.aten.detach_.default:
        return []
    declared = internals.schema(op).arguments
    names = [a.name for a in declared if a.alias_info and a.alias_info.is_write]
    return ["input" if name == "self" else name for name in names]
