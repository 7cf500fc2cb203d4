"""One name for an operator in all its spellings, and its arguments by name."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import internals
from et_passkit.engine.internals import OpOverload
from et_passkit.engine.sizes import settled

_VIEWS = "permute squeeze unsqueeze slice select unbind expand narrow t as_strided"
_SPELLINGS = {
    "view": "reshape _unsafe_view _reshape_alias view_copy",
    "alias": "alias_copy detach detach_copy",
    "clone": "_clone_dim_order contiguous lift_fresh_copy",
    "to": "_to_copy _to_dim_order_copy",
    "transpose": "transpose_copy swapaxes swapdims",
    "split": "split_copy split_with_sizes split_with_sizes_copy chunk unsafe_split tensor_split",
    "cat": "concat concatenate",
    "pad": "constant_pad_nd",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "batch_norm": "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
    "layer_norm": "native_layer_norm",
    "softmax": "_softmax",
    "log_softmax": "_log_softmax",
    "adaptive_avg_pool2d": "_adaptive_avg_pool2d",
    "channel_shuffle": "native_channel_shuffle",
    "clamp": "clip",
    "mul": "multiply",
    "div": "divide true_divide",
    "sub": "subtract",
    "quantize": "quantize_per_tensor quantize_per_channel quantize_per_channel_group "
    "quantize_per_token",
    "dequantize": "dequantize_per_tensor dequantize_per_channel dequantize_per_channel_group "
    "dequantize_per_token",
    **{view: f"{view}_copy" for view in _VIEWS.split()},
}
_NAMES = {spelling: name for name, many in _SPELLINGS.items() for spelling in many.split()}
_OUR_NAMESPACES = ("aten", "dim_order_ops", "quantized_decomposed")

STORAGE_TRANSPOSE = "storage_transpose"
"""The key of ``node.meta`` that marks a copy which changes a tensor's storage order."""
RESHAPES = frozenset({"view", "flatten", "unflatten", "squeeze", "unsqueeze"})
"""Operators that keep the row-major sequence of elements."""
MOVEMENTS = RESHAPES | {
    *("alias", "clone", "permute", "transpose", "t", "movedim", "flip", "roll"),
    *("slice", "select", "narrow", "split", "unbind", "getitem", "cat", "stack"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
}
"""Operators whose results are elements of their tensor operands, chosen by position alone."""
_PASSING_ON = frozenset({"dropout", "expand", "quantize", "dequantize"})


def op_name(node: Node) -> str:
    """The operator's name, the same for its ATen, in-place and edge spellings.

    ``relu_`` is "relu"; ``reshape`` and ``view_copy`` are "view"; ``conv2d`` is "convolution".
    A custom operator is "namespace.name". A node that calls nothing gives its kind, such as
    "placeholder".
    """
    return _target_name(node.target) if node.op == "call_function" else node.op


@functools.cache
def _target_name(target: Any) -> str:
    op = internals.aten_op(target)
    if op is None:
        return "getitem" if target is operator.getitem else getattr(target, "__name__", str(target))
    name = op.overloadpacket.__name__
    if op.namespace not in _OUR_NAMESPACES:
        return f"{op.namespace}.{name}"
    if not name.endswith("__"):
        name = name.removesuffix("_")
    name = _NAMES.get(name, name)
    return "view_dtype" if name == "view" and internals.overload_name(op) == "dtype" else name


def spelling(node: Node) -> str:
    """The operator as this graph spells it, such as "conv2d", for messages."""
    wraps = op_name(node).startswith("auto_functionalized")  # A custom operator that writes.
    op = internals.aten_op(node.args[0] if wraps else node.target)
    return op.overloadpacket.__name__ if op else op_name(node)


def written_as(node: Node) -> str:
    """The operator as the model's author called it, where it is still that operator."""
    called = [*node.meta.get("torch_fn", ("", ""))[1].split("."), ""][1]
    return called if _NAMES.get(called, called) == op_name(node) else spelling(node)


def find(graph: Graph, names: Collection[str]) -> list[Node]:
    """The nodes with these `op_name`s, in graph order. Other nodes cost nothing."""
    targets = [t for t in internals.called_targets(graph) if _target_name(t) in names]
    return sorted(n for t in targets for n in graph.find_nodes(op="call_function", target=t))


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by schema name, defaults filled in. ``self`` is called "input"."""
    found = {}
    for position, (name, key, default) in enumerate(_parameters(node.target)):
        given = position < len(node.args)
        found[key] = node.args[position] if given else node.kwargs.get(name, default)
    return found


def by_schema(node: Node, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `arguments`: positional and keyword arguments for a node's operator."""
    op = internals.aten_op(node.target)
    assert op is not None
    args, kwargs = [], {}
    for parameter, argument in zip(internals.schema(op).arguments, named.values(), strict=True):
        if not parameter.kwarg_only:
            args.append(argument)
        elif argument != parameter.default_value:
            kwargs[parameter.name] = argument
    return without_absent(op, args, len(node.args)), kwargs


def without_absent(op: Any, args: Sequence[Any], fewest: int = 0) -> tuple[Any, ...]:
    """Drop last arguments that are None by default too. XNNPACK counts them to find a bias."""
    declared = internals.aten_op(op)
    parameters, count = internals.schema(declared).arguments if declared else [], len(args)
    while fewest < count <= len(parameters) and args[count - 1] is None:
        last = parameters[count - 1]
        if not last.has_default_value() or last.default_value is not None:
            break
        count -= 1
    return tuple(args[:count])


@functools.cache
def _parameters(target: Any) -> list[tuple[str, str, Any]]:
    op = internals.aten_op(target)
    declared = internals.schema(op).arguments if op else []
    return [(a.name, "input" if a.name == "self" else a.name, a.default_value) for a in declared]


def is_pointwise(node: Node) -> bool:
    """Whether each element of the result depends only on the operands at that position."""
    op = internals.aten_op(node.target)
    return op is not None and (torch.Tag.pointwise in op.tags or op_name(node) in _UNTAGGED)


_UNTAGGED = frozenset(
    "relu relu6 hardtanh hardswish hardsigmoid gelu silu mish leaky_relu elu sigmoid tanh "
    "softplus where masked_fill".split()
)


def is_random(node: Node) -> bool:
    op = internals.aten_op(node.target)
    return op is not None and torch.Tag.nondeterministic_seeded in op.tags


def users(node: Node) -> list[Node]:
    """The users that need the node, which the checks that export puts around casts do not."""
    return [user for user in node.users if op_name(user) != "_assert_tensor_metadata"]


def only_user(node: Node) -> Node | None:
    """The one user, or None."""
    found = users(node)
    return found[0] if len(found) == 1 else None


def operand(node: Node, position: int = 0) -> Node:
    """An argument that is known to be a node."""
    found = node.args[position] if node.args else next(iter(node.kwargs.values()))
    assert isinstance(found, Node)
    return found


def value(node: Node) -> Any:
    """The fake tensor, symbol or sequence that stands for a node's result."""
    return node.meta.get("val")


def is_tensor(argument: object) -> bool:
    """Whether an argument is a node that gives a tensor."""
    return isinstance(argument, Node) and isinstance(value(argument), torch.Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    """Ints, and a ``SymInt`` for each dynamic size. Compare those with `same_size`."""
    return settled(value(node).shape)


def operator_named(name: str) -> OpOverload:
    """The operator for text such as ``"aten.pixel_unshuffle.default"``."""
    try:
        namespace, packet, *overload = name.split(".")
        return getattr(
            getattr(getattr(torch.ops, namespace), packet), "".join(overload) or "default"
        )
    except (AttributeError, ValueError) as error:
        raise PasskitError(
            f"A PassSpec emits {name!r}, which is no operator. Write 'aten.name.overload'."
        ) from error


def passes_on(node: Node) -> bool:
    """Whether a node only moves values, or rounds them to a scale."""
    return op_name(node) in MOVEMENTS or op_name(node) in _PASSING_ON


def readers(node: Node) -> list[Node]:
    """The nodes that compute with a value, behind any that only move it or round it."""
    found, pending = dict[Node, None](), [node]
    while pending:
        new = [user for user in users(pending.pop()) if user not in found]
        found |= dict.fromkeys(new)
        pending += filter(passes_on, new)
    return [user for user in found if not passes_on(user)]
