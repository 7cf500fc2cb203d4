"""``xnnpack.split_projections``"""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    float_weight,
    normalize_axis,
    only_user,
    op_name,
    operand,
    require,
    same_size,
    shape,
    users,
)


@dataclass(frozen=True)
class Packed:
    """``view`` is the layer itself, or a reshape of it that keeps its features."""

    layer: Node
    view: Node
    split: Node


class SplitProjections(Rewrite[Packed]):
    """XNNPACK has no split, so one layer for query, key and value would cut the delegate.

    q, k, v = linear(x, w).split(d, -1)  ->  q = linear(x, w[:d]); ...
    """

    anchors = ("split",)
    verb = "split"

    def match(self, node: Node, program: Program) -> Packed | None:
        layer = view = operand(node)
        if op_name(view) == "view" and only_user(operand(view)):
            layer = operand(view)
        if op_name(layer) != "linear" or not only_user(view) or len(node.all_input_nodes) > 1:
            return None
        is_last = normalize_axis(arguments(node)["dim"], len(shape(view))) == len(shape(view)) - 1
        keeps_features = same_size(shape(view)[-1], shape(layer)[-1])
        return Packed(layer, view, node) if is_last and keeps_features else None

    def check(self, found: Packed, program: Program) -> None:
        args = arguments(found.layer)
        require(len(shape(args["weight"])) == 2, "its weight is a vector")
        require(all(shape(part)[-1] for part in users(found.split)), "a part is empty")
        for key in ("weight", "bias"):
            if args[key]:
                float_weight(args[key], program, key)
        require(not program.is_written(found.layer), "its result is changed in place")

    def replace(self, found: Packed, edit: Editor) -> None:
        args, split, here = arguments(found.layer), found.split, edit.before(found.view)
        stored = {k: float_weight(args[k], edit.program) for k in ("weight", "bias") if args[k]}
        widths = [int(part.shape[-1]) for part in split.meta["val"]]
        built = {}
        for part in users(split):
            index = part.args[1]
            own = {
                key: here.constant(whole.split(widths)[index].clone(), key, [args[key]])
                for key, whole in stored.items()
            }
            built[part] = edit.before(found.layer).call_like(found.layer, **own)
            if found.view is not found.layer:
                sizes = [*found.view.args[1][:-1], widths[index]]
                built[part] = here.reshape(built[part], sizes)
        for part, new in built.items():
            edit.replace(part, new)
