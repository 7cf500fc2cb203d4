"""Which nodes round, and kernels that compute them otherwise to show how much that matters."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine import aliasing, internals
from et_passkit.engine.comparison import literals
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import MOVEMENTS, arguments, is_random, is_tensor, op_name, shape, value
from et_passkit.engine.program import Program
from et_passkit.engine.quantization import qparams_of
from et_passkit.verification.evaluator import Kernel
from et_passkit.verification.tolerance import magnitude

_EXACT = MOVEMENTS | frozenset(
    "to type_as copy dequantize pad expand repeat gather index index_select embedding where "
    "masked_fill relu relu6 hardtanh clamp clamp_min clamp_max threshold maximum minimum max min "
    "amax amin max_pool1d max_pool2d max_pool2d_with_indices sort topk abs neg sign floor ceil "
    "round trunc nan_to_num tril triu median max_pool3d max_pool3d_with_indices "
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d".split()
)
"""Operators that choose or copy values. A cast is one: the program asks for its rounding."""
# The noise in units of the type's epsilon. One rounding errs by at most a half, and a replacement
# has several. Half precision has no digits to spare for a margin.
_NOISE, _NOISE_IN_HALF_PRECISION = 16, 1


def rounds(node: Node) -> bool:
    """Whether a node computes with floats, so that an equal formula may give other last bits."""
    if internals.aten_op(node.target) is None or op_name(node) in _EXACT or _draws(node):
        return False
    if aliasing.viewed(node) and not aliasing.written(node) and op_name(node) != "einsum":
        return False
    results = (leaf for leaf in pytree.tree_leaves(value(node)) if isinstance(leaf, torch.Tensor))
    return op_name(node) == "quantize" or any(result.is_floating_point() for result in results)


def row_major(node: Node, args: Any, kwargs: Any) -> Any:
    """A kernel that works on row-major copies, so that strides cannot affect its rounding."""
    if not rounds(node) or op_name(node) == "as_strided":
        return NotImplemented
    return _recomputed(node, args, kwargs, lambda t: t.clone(memory_format=torch.contiguous_format))


def wide(nodes: Collection[Node], noise: torch.Generator | None = None) -> Kernel:
    """A kernel that computes some nodes in the next wider float, and rounds only their results.

    That takes away the error of long sums, which depends on the order in which a kernel adds.
    With ``noise``, each element of each operand is first moved by a few units in the last place.
    The results then spread as far as the rounding of weights and of earlier steps could move them,
    cancellation included.
    """

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        wider = tensor.to(torch.float32 if tensor.itemsize < 4 else torch.float64, copy=True)
        if noise is not None:
            wider *= 1 + _last_places(tensor, noise).to(wider.dtype)
        return wider

    def narrow_again(tensor: torch.Tensor) -> torch.Tensor:
        return widen(tensor).to(tensor.dtype)

    def kernel(node: Node, args: Any, kwargs: Any) -> Any:
        if node not in nodes:
            return NotImplemented
        try:
            result = _recomputed(node, args, kwargs, widen)
        except (RuntimeError, AssertionError):  # quantize, for one, takes only float32.
            result = _recomputed(node, args, kwargs, narrow_again)
        if noise is not None and _is_recurrent(node):
            _disturb_state(pytree.tree_leaves(result), noise)
        return result

    return kernel


def _last_places(like: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
    """Relative errors of either sign, never near zero, so that one alone always moves a result."""
    steps = torch.rand(like.shape, generator=noise, dtype=torch.float32) - 0.5
    units = _NOISE_IN_HALF_PRECISION if like.itemsize < 4 else _NOISE
    return units * torch.finfo(like.dtype).eps * (steps + 0.5 * steps.sign())


def _is_recurrent(node: Node) -> bool:
    return "hx" in arguments(node)


def _disturb_state(results: list[torch.Tensor], noise: torch.Generator) -> None:
    """A recurrent layer rounds its state at each step, and terms of that size then cancel.

    Behind saturated gates, no noise in its operands shows that.
    """
    size = max(float(magnitude(result).max()) for result in results)
    for result in results:
        result += size * _last_places(result, noise)


def _recomputed(
    node: Node, args: Any, kwargs: Any, copy: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """The usual result, with its strides and aliases, holding values from copied operands."""
    call: Any = node.target
    other_args, other_kwargs = pytree.tree_map_only(torch.Tensor, copy, (args, kwargs))
    other = call(*other_args, **other_kwargs)
    result = call(*args, **kwargs)
    for kept, fresh in zip(pytree.tree_leaves(result), pytree.tree_leaves(other), strict=True):
        if isinstance(kept, torch.Tensor) and not _is_operand(kept, node, args):
            # Noise may leave an operator's domain, as in (-2) ** 4.0001. NaN would excuse anything.
            kept.copy_(fresh.where(~fresh.isnan(), kept) if fresh.is_floating_point() else fresh)
    return result


def _is_operand(result: torch.Tensor, node: Node, args: Any) -> bool:
    """An einsum may turn out to be a view, and must not be written through."""
    if aliasing.written(node) or not aliasing.viewed(node):
        return False
    operands = (leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, torch.Tensor))
    return any(result.untyped_storage() is operand.untyped_storage() for operand in operands)


def _draws(node: Node) -> bool:
    """Attention and recurrent layers are tagged as random even where they drop nothing out."""
    args = arguments(node)
    drops_between_layers = args.get("train") and args.get("dropout")
    is_idle = args.get("dropout_p") == 0 or (_is_recurrent(node) and not drops_between_layers)
    return is_random(node) and not is_idle


def same_arithmetic(before: Program, after: Program) -> bool:
    """Whether two programs do the same sums on the same weights, and only move data otherwise."""
    return _value_numbers(before) == _value_numbers(after)


def _value_numbers(program: Program) -> set[int]:
    """A hash of each calculation, blind to the data movement between calculations."""
    origins: dict[Node, frozenset[int]] = {}
    calculations = set()
    inputs = {node: position for position, node in enumerate(program.user_inputs())}
    for node in program.nodes():
        name = op_name(node)
        if name in MOVEMENTS or name in ("quantize", "dequantize"):
            sources = (
                origins[n] for n in node.all_input_nodes if is_tensor(n) or name == "getitem"
            )
            origins[node] = frozenset().union(*sources)
            if name not in MOVEMENTS:
                calculations.add(hash((qparams_of(node), origins[node])))
            continue
        if node.op == "call_function":
            described = literals(node, lambda n: (sorted(origins[n]), is_tensor(n) and shape(n)))
            identity = hash((node.target, described))
            if is_tensor(node) or any(map(is_tensor, node.users)):
                calculations.add(identity)
        elif program.state_name(node) is not None and is_tensor(node):
            identity = id(program.stored(node))
        else:
            identity = inputs.get(node, -1)
        origins[node] = frozenset({identity})
    return calculations
