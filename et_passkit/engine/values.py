"""Compute ``meta["val"]`` for single nodes, so that nothing has to replay a whole graph."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import ShapeEnv, compute_unbacked_bindings

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine.internals import (
    FakeTensor,
    FakeTensorMode,
    bound_sympy,
    call_on_fakes,
    pytree,
)
from et_passkit.engine.ops import op_name, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import expression, is_static, same_layout


def fake_mode(program: Program) -> FakeTensorMode:
    """The mode of the program's activations, which knows its symbols."""
    found = (
        leaf for node in reversed(program.graph.nodes) for leaf in pytree.tree_leaves(value(node))
    )
    fake = next((leaf for leaf in found if isinstance(leaf, FakeTensor)), None)
    return FakeTensorMode(shape_env=ShapeEnv()) if fake is None else fake.fake_mode


def symbols_protected(program: Program) -> AbstractContextManager[Any]:
    """Forks share their symbols with the caller's program, where ``int(size)`` would fix one."""
    environment = fake_mode(program).shape_env
    return environment.suppress_guards() if environment else nullcontext()


def fake_like(tensor: Any, mode: FakeTensorMode) -> Any:
    """A tensor's stand-in under a mode. Anything else is passed through."""
    if not isinstance(tensor, torch.Tensor) or getattr(tensor, "fake_mode", None) is mode:
        return tensor
    with mode:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def infer(node: Node, mode: FakeTensorMode, assumed: dict[Node, Any] | None = None) -> Any:
    """What a call gives for its operands' values, some of which may be ``assumed`` instead."""

    def read(source: Node) -> Any:
        known = assumed[source] if assumed and source in assumed else value(source)
        return pytree.tree_map(lambda leaf: fake_like(leaf, mode), known)

    args, kwargs = map_arg((node.args, node.kwargs), read)
    return call_on_fakes(node.target, args, kwargs, mode)


def bind_number(node: Node, least: int, most: int, program: Program) -> None:
    """Record where the symbol of an ``item`` comes from, and its range, as export would have."""
    symbol, environment = expression(value(node)), value(node).node.shape_env
    node.meta["unbacked_bindings"] = compute_unbacked_bindings(environment, value(node))
    environment.constrain_symbol_range(symbol, least, most)
    if program.exported:
        program.exported.range_constraints[symbol] = environment.var_to_range[symbol]


def restride(node: Node, tensor: FakeTensor) -> dict[Node, Any] | None:
    """The values that would change if a node's result lay in memory as ``tensor`` does.

    None if the change would reach an output, a branch or an operator that reads strides.
    """
    changed: dict[Node, Any] = {node: tensor}
    pending, queued = sorted(node.users), set(node.users)
    while pending:
        user = heapq.heappop(pending)
        reads_strides = op_name(user) in ("as_strided", "sym_stride")
        if (
            user.op == "output"
            or reads_strides
            or any(value(n) is None for n in user.all_input_nodes)
        ):
            return None
        result = infer(user, tensor.fake_mode, changed)
        pairs = zip(pytree.tree_leaves(result), pytree.tree_leaves(value(user)), strict=False)
        if any(isinstance(old, torch.Tensor) and not same_layout(new, old) for new, old in pairs):
            changed[user] = result
            for later in user.users.keys() - queued:
                queued.add(later)
                heapq.heappush(pending, later)
    del changed[node]
    return changed


def fill_missing(program: Program) -> None:
    """Give values to the nodes that lack one, as those do that ``convert_pt2e`` adds."""
    missing = [node for node in program.graph.nodes if "val" not in node.meta]
    if any(node.op == "placeholder" and node.users for node in missing):
        raise PasskitError(
            "This GraphModule records no shapes. Capture the model with "
            "torch.export.export(model, inputs).module(check_guards=False)."
        )
    mode = fake_mode(program)
    for node in missing:
        if node.op == "get_attr" and isinstance(stored := program.stored(node), torch.Tensor):
            node.meta["val"] = fake_like(stored, mode)
        elif node.op == "call_function" and all("val" in n.meta for n in node.all_input_nodes):
            node.meta["val"] = infer(node, mode)


def limits_of(size: Any, program: Program | None = None) -> tuple[int, int | None]:
    """The least and the most that a size can be, as ``program`` states it or else as traced.

    The most is None if it has no bound.
    """
    if is_static(size):
        return int(expression(size)), int(expression(size))
    stated = program.exported.range_constraints if program and program.exported else {}
    limits = bound_sympy(expression(size), size.node.shape_env.var_to_range | stated)
    least, most = (int(end) if end.is_Integer else None for end in (limits.lower, limits.upper))
    return least or 0, most


def dynamic_shapes_of(program: Program, inputs: Sequence[Any]) -> Any:
    """A program's dynamic sizes, said again for another export on these flat inputs."""

    def dim(size: torch.SymInt) -> Any:
        least, most = limits_of(size, program)
        return torch.export.Dim.AUTO(min=least, max=most)

    shapes = torch.export.ShapesCollection()
    for given, node in zip(inputs, program.user_inputs(), strict=True):
        sizes = enumerate(value(node).shape) if isinstance(given, torch.Tensor) else ()
        if dynamic := {axis: dim(size) for axis, size in sizes if not is_static(size)}:
            shapes[given] = dynamic
    return shapes if len(shapes) else None
