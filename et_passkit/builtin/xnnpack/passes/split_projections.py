"""``xnnpack.split_projections``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    arguments,
    only_user,
    op_name,
    require,
    same_size,
    shape,
    users,
)
from et_passkit.passes.split_linear import linear_weights, with_features


@dataclass(frozen=True)
class Packed:
    """``view`` is the layer, or a reshape that keeps its features. Each part has some of those."""

    layer: Node
    view: Node
    parts: dict[Node, Tensor]


class SplitProjections(Rewrite[Packed]):
    """XNNPACK has no split, so one layer for query, key and value would cut the delegate.

    q, k, v = linear(x, w).split(d, -1)  ->  q = linear(x, w[:d]); ...
    """

    anchors = ("linear",)
    verb = "split"

    def match(self, node: Node, program: Program) -> Packed | None:
        user = only_user(node)
        view = user if user and op_name(user) == "view" else node
        if not (shape(view) and shape(node) and same_size(shape(view)[-1], shape(node)[-1])):
            return None
        rank, parts = len(shape(view)), {}
        features = torch.arange(shape(node)[-1]).view(*[1] * (rank - 1), -1)
        for cut in users(view):
            is_cut = op_name(cut) in ("split", "slice") and cut.all_input_nodes == [view]
            if not (is_cut and arguments(cut)["dim"] in (-1, rank - 1)):
                return None
            found = cut.target(features, *cut.args[1:], **cut.kwargs)  # type: ignore[operator]
            if op_name(cut) == "slice":
                parts[cut] = found.flatten()
            else:
                parts |= {item: found[item.args[1]].flatten() for item in users(cut)}
        return Packed(node, view, parts) if len(parts) > 1 else None

    def check(self, found: Packed, program: Program) -> None:
        features = torch.cat(list(found.parts.values()))
        require(len(features) == len(features.unique()), "its parts overlap")
        require(all(map(len, found.parts.values())), "a part is empty")
        require(len(shape(arguments(found.layer)["weight"])) == 2, "its weight is a vector")
        require(not program.is_written(found.layer), "its result is changed in place")
        linear_weights(found.layer, program)

    def replace(self, found: Packed, edit: Editor) -> None:
        weights, built = linear_weights(found.layer, edit.program), {}
        for part, features in found.parts.items():
            built[part] = with_features(found.layer, weights, features, edit)
            if found.view is not found.layer:
                sizes = [*list(arguments(found.view).values())[1][:-1], len(features)]
                built[part] = edit.before(found.view).reshape(built[part], sizes)
        for part, new in built.items():
            edit.replace(part, new)
