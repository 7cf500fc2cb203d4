"""``core.functionalize_views``"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from et_passkit.engine import (
    Draft,
    Editor,
    GraphPass,
    Refusal,
    aliasing,
    arguments,
    internals,
    is_static,
    is_tensor,
    op_name,
    operand,
    require,
    same_shape,
    shape,
    users,
    value,
)
from et_passkit.engine.ops import RESHAPES, is_random

aten = torch.ops.aten
_IN_ORDER = RESHAPES | {"alias", "clone", "to", "dropout", "view_as", "reshape_as", "ravel"}
_PERMUTES = ("permute", "transpose", "t", "movedim", "moveaxis", "mT", "numpy_T")


class FunctionalizeViews(GraphPass):
    """A quantizer puts a copy behind each view, so a write reaches no other view of its memory.

        y[:, :2] *= 3; f(y)  ->  f(cat([y[:, :2] * 3, y[:, 2:]], 1))

    A buffer or an input is then written whole. Each later reader gets its view of the new value.
    """

    def run(self, draft: Draft) -> None:
        draft.remarks.clear()
        for writer in sorted(aliasing.writers(draft.program.graph)):
            try:
                write = Write.at(writer)
            except Refusal as refusal:
                draft.remark(writer, f"not made functional: {refusal}")
                continue
            if write and draft.open():
                return self.run(draft)
            if write:
                write.replace(draft.editor(writer.next))
                draft.rewrites += 1
        return None


@dataclass(frozen=True)
class Write:
    """An in-place operator whose effect is read through another node than its result.

    Attributes:
        chain: The views from its target up to ``root``, without that.
        holder: The buffer or the input whose memory it writes, if it is one.
        stale: The earlier views of that memory, each with its later readers.
    """

    writer: Node
    chain: list[Node]
    root: Node
    holder: Node | None
    stale: dict[Node, list[Node]]

    @classmethod
    def at(cls, writer: Node) -> Write | None:
        op, targets = internals.aten_op(writer.target), aliasing.written(writer)
        if op is None or torch.Tag.inplace_view in op.tags or targets != list(writer.args[:1]):
            return None
        chain, root = list[Node](), targets[0]
        while source := _source(root):
            chain, root = [*chain, root], source
        earlier = sorted(node for node in aliasing.views(root) if node < writer)
        family = {root}
        family.update(node for node in earlier if _source(node) in family)
        later = {n: [u for u in users(n) if u > writer] for n in earlier if n in family}
        holder = root
        while aliasing.written(holder) and is_tensor(holder):
            holder = operand(holder)
        is_held = holder.op != "call_function"
        is_read = any(op_name(user) != "sym_size" for own in later.values() for user in own)
        if not (is_read or (chain and is_held)):
            return None
        for view in filter(is_tensor, chain):
            _require_invertible(view)
        stale = {node: readers for node, readers in later.items() if readers}
        return cls(writer, chain, root, holder if is_held else None, stale)

    def replace(self, edit: Editor) -> None:
        writer, target = self.writer, operand(self.writer)
        if op_name(writer) == "copy" and _is_same_view(target, writer.args[1]):
            edit.replace(writer, target)  # As ``y[:, :2] *= 3`` ends.
            return
        edit = edit.before(writer) if self.chain else edit
        twins = {self.root: self._new_root(edit) if self.chain else writer}

        def twin(node: Node) -> Node:
            if node not in twins:
                twins[node] = _again(edit, node, twin(operand(node)))
            return twins[node]

        for node, readers in self.stale.items():
            for reader in readers:
                reader.replace_input_with(node, twin(node))
        if self.chain:
            edit.replace(writer, twin(target) if users(writer) else target)
        for node in reversed(self.stale):
            if node.op == "call_function" and not aliasing.written(node):
                edit.erase(node)

    def _new_root(self, edit: Editor) -> Node:
        new = _result(edit, self.writer)
        for view in filter(is_tensor, self.chain):
            new = _put_back(edit, view, new)
        if self.holder:
            return edit.call(aten.copy_.default, self.holder, new)
        if not set(aliasing.bases(new)).isdisjoint(aliasing.bases(*self.writer.all_input_nodes)):
            new = edit.call(aten.clone.default, new)
        return edit.strided_like(new, self.root)


def _source(node: Node) -> Node | None:
    """The node whose memory this one is for certain, unless it writes to that."""
    if op_name(node) == "getitem":
        return operand(node) if _source(operand(node)) else None
    is_operator = node.op == "call_function" and internals.aten_op(node.target) is not None
    if not (is_operator and aliasing.viewed(node) and is_tensor(node.args[0])):
        return None
    is_view = not aliasing.written(node) and aliasing.returns_its_operand(node)
    return operand(node) if is_view else None


def _again(edit: Editor, view: Node, source: Node) -> Node:
    if op_name(view) == "getitem":
        return edit.item(source, view.args[1])  # type: ignore[arg-type]
    return edit.call_like(view, input=source)


def _is_same_view(first: Any, second: Any) -> bool:
    if first is second or not (isinstance(second, Node) and _source(first) and _source(second)):
        return first is second
    calls = [(node.target, node.args[1:], node.kwargs) for node in (first, second)]
    return calls[0] == calls[1] and _is_same_view(operand(first), operand(second))


def _result(edit: Editor, writer: Node) -> Node:
    """What the writer leaves in its target."""
    name, target = op_name(writer), operand(writer)
    given: Any = 0 if name == "zero" else writer.args[1] if name in ("copy", "fill") else None
    if is_tensor(given) and (known := edit.program.constant(given)) is not None:
        given = known.item() if known.numel() == 1 else given
    if is_tensor(given):
        result = given
    elif given is not None:
        result = edit.call(aten.full_like.default, target, given)
    else:
        overload = internals.overload_name(writer.target)  # type: ignore[arg-type]
        op = None if is_random(writer) else getattr(getattr(aten, name, None), overload, None)
        own = target if op else edit.call(aten.clone.default, target)
        result = edit.call(op or writer.target, own, *writer.args[1:], **writer.kwargs)  # type: ignore[arg-type]
    if value(result).dtype != value(target).dtype:
        result = edit.call(aten.to.dtype, result, value(target).dtype)
    if same_shape(shape(result), shape(target)):
        return result
    return edit.emit(lambda x, like: x.expand(like.shape), result, target)


def _parent(view: Node) -> Node:
    return operand(operand(view)) if op_name(view) == "getitem" else operand(view)


def _require_invertible(view: Node) -> None:
    name = op_name(view)
    require(name not in ("as_strided", "view_dtype"), f"it writes through {name}")
    is_known = name in (*_IN_ORDER, *_PERMUTES, "slice", "select") or _span(view)
    require(is_known or is_static(*shape(_parent(view))), f"it writes through a dynamic {name}")


def _put_back(edit: Editor, view: Node, part: Node) -> Node:
    """The value of a view's parent, once the view holds ``part``."""
    name, parent = op_name(view), _parent(view)
    if span := _span(view):
        return edit.emit(_spliced, parent, part, *span)
    if name in ("slice", "select"):
        scatter = getattr(aten, f"{name}_scatter").default
        return edit.call(scatter, parent, part, *view.args[1:], **view.kwargs)
    if name in _IN_ORDER:
        is_alike = same_shape(shape(part), shape(parent))
        return part if is_alike else edit.emit(lambda x, like: x.reshape(like.shape), part, parent)
    if name in _PERMUTES:  # Sizes that differ show where each axis went.
        probe = torch.empty(tuple(range(2, 2 + len(shape(parent)))), device="meta")
        moved = _viewed(view, probe).shape
        return edit.permute(part, [moved.index(size) for size in probe.shape])
    sizes = shape(parent)
    places = _viewed(view, torch.arange(math.prod(sizes)).view(sizes)).flatten()
    return edit.emit(
        lambda x, new: x.flatten().index_put((places,), new.flatten()).view(sizes), parent, part
    )


def _span(view: Node) -> tuple[int, int, int] | None:
    """The axis, the start and the end, for a view that is one stretch of a static axis."""
    cut = operand(view) if op_name(view) == "getitem" else view
    name, args = op_name(cut), arguments(cut)
    if name not in ("slice", "select", "narrow", "split", "unbind") or args.get("step", 1) != 1:
        return None
    size = shape(operand(cut))[dim := args["dim"] % len(shape(operand(cut)))]
    if len(cut.all_input_nodes) > 1 or not is_static(size):
        return None
    if cut is not view:
        lengths = [1 if name == "unbind" else int(piece.shape[dim]) for piece in value(cut)]
        index: Any = view.args[1]
        return dim, sum(lengths[:index]), sum(lengths[:index]) + lengths[index]
    start = slice(args.get("start", args.get("index")), None).indices(size)[0]
    return dim, start, start + (1 if name == "select" else shape(view)[dim])


def _spliced(whole: Tensor, part: Tensor, dim: int, start: int, end: int) -> Tensor:
    pieces = [part if part.dim() == whole.dim() else part.unsqueeze(dim)] * (start < end)
    pieces = [aten.slice(whole, dim, 0, start)] * (start > 0) + pieces
    pieces += [aten.slice(whole, dim, end, whole.shape[dim])] * (end < whole.shape[dim])
    return torch.cat(pieces, dim) if len(pieces) > 1 else [*pieces, whole][0]


def _viewed(view: Node, tensor: Tensor) -> Tensor:
    """The same view of another tensor."""
    source = _viewed(operand(view), tensor) if op_name(view) == "getitem" else tensor
    rest, kwargs = map_arg((view.args[1:], view.kwargs), value)
    return view.target(source, *rest, **kwargs)  # type: ignore[operator]
