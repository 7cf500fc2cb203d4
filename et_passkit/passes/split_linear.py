"""``core.split_linear``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Movement,
    Program,
    Refusal,
    Rewrite,
    arguments,
    float_weight,
    inverse_permutation,
    is_static,
    is_tensor,
    moves_data,
    only_user,
    op_name,
    require,
    shape,
    users,
)

aten = torch.ops.aten


@dataclass(frozen=True)
class Part:
    """``result`` is some ``features`` of the layer, reshaped and then permuted by ``dims``."""

    result: Node
    features: torch.Tensor
    dims: tuple[int, ...]

    @classmethod
    def of(cls, movement: Movement) -> Part:
        ((source, positions),) = movement.index_maps()
        require(positions.numel(), f"{movement.result.name} is empty")
        width = source.shape[-1]
        features, rank = (positions % width).unique(return_inverse=True)
        positions = positions // width * len(features) + rank
        first = positions.flatten()[0]
        steps = [
            int(positions.select(axis, 1).flatten()[0] - first) if size > 1 else source.numel()
            for axis, size in enumerate(positions.shape)
        ]
        order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
        everything = torch.arange(source.numel() // width * len(features))
        if not torch.equal(positions.permute(order).flatten(), everything):
            raise Refusal(f"{movement.result.name} is not a set of whole features")
        return cls(movement.result, features, inverse_permutation(order))


@dataclass(frozen=True)
class Packed:
    layer: Node
    parts: list[Part]


class SplitLinear(Rewrite[Packed]):
    """One layer for query, key and value needs a transpose of rank 5 to take them apart.

        q, k, v = linear(x, w).view(b, n, 3, h, d).permute(2, 0, 3, 1, 4)
            ->  q = linear(x, w[:h * d]).view(b, n, h, d).permute(0, 2, 1, 3); ...

    Each part also gets a scale of its own.
    """

    anchors = ("linear",)
    verb = "split"

    def match(self, node: Node, program: Program) -> Packed | None:
        chain = [node]
        while (user := only_user(chain[-1])) and moves_data(user) and _reads_one(user):
            chain.append(user)
        results = users(chain[-1])
        if len(results) < 2 or not {"permute", "transpose"} & {*map(op_name, chain)}:
            return None
        if not all(op_name(r) in ("getitem", "select", "slice") and _reads_one(r) for r in results):
            return None
        require(is_static(*shape(node)), "it has a dynamic size")
        return Packed(node, [Part.of(Movement(node, (*chain[1:], r))) for r in results])

    def check(self, found: Packed, program: Program) -> None:
        features = torch.cat([part.features for part in found.parts])
        require(len(features) == len(features.unique()), "its parts overlap")
        require(len(shape(arguments(found.layer)["weight"])) == 2, "its weight is a vector")
        linear_weights(found.layer, program)
        for node in (found.layer, *(part.result for part in found.parts)):
            require(not program.is_written(node), f"{node.name} is changed in place")

    def replace(self, found: Packed, edit: Editor) -> None:
        weights, built = linear_weights(found.layer, edit.program), []
        for part in found.parts:
            sizes = [shape(part.result)[axis] for axis in inverse_permutation(part.dims)]
            heads = edit.reshape(with_features(found.layer, weights, part.features, edit), sizes)
            built.append(edit.strided_like(edit.permute(heads, part.dims), part.result))
        for part, new in zip(found.parts, built, strict=True):
            edit.replace(part.result, new)


def linear_weights(layer: Node, program: Program) -> dict[str, torch.Tensor]:
    given = {key: arguments(layer)[key] for key in ("weight", "bias")}
    return {key: float_weight(node, program, key) for key, node in given.items() if node}


def with_features(
    layer: Node, weights: dict[str, torch.Tensor], features: torch.Tensor, edit: Editor
) -> Node:
    """A linear layer again, for some of its outputs."""
    rows = {k: edit.constant(w[features], k, [arguments(layer)[k]]) for k, w in weights.items()}
    return edit.call_like(layer, **rows)


def _reads_one(node: Node) -> bool:
    return len(node.all_input_nodes) == 1 and (is_tensor(node) or op_name(node) != "getitem")
