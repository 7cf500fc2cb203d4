"""Axes, and permutations of them."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Node

from et_passkit.engine.ops import arguments, op_name, shape


def normalize_axis(axis: int, rank: int) -> int:
    """An axis counted from the front. As in PyTorch, a scalar takes 0 and -1."""
    return axis % max(rank, 1)


def reduced_axes(node: Node) -> list[int]:
    """The axes that a reduction such as ``sum`` works on, sorted. No ``dim`` means all of them."""
    args = arguments(node)
    rank, dims = len(shape(args["input"])), args.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(normalize_axis(dim, rank) for dim in dims)


def inverse_permutation(order: Sequence[int]) -> tuple[int, ...]:
    """The permutation that undoes one."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permutation_of(node: Node) -> tuple[int, ...] | None:
    """For a permute or a transpose, the operand's axis that each axis of the result is."""
    if op_name(node) not in ("permute", "transpose"):
        return None
    rank, (_, *given) = len(shape(node)), arguments(node).values()
    if op_name(node) == "permute":
        return tuple(normalize_axis(dim, rank) for dim in given[0])
    first, second = (normalize_axis(dim, rank) for dim in given)
    return tuple({first: second, second: first}.get(axis, axis) for axis in range(rank))
