"""``qualcomm.guard_hadamard``"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from et_passkit.engine import Editor, Program, Rewrite, arguments, op_name, operand, shape

_BACKEND_TOLERANCE = 1e-4  # The atol with which the backend's RecomposeHadamard compares weights.


@dataclass(frozen=True)
class Layer:
    node: Node
    matrix: torch.Tensor


class GuardHadamard(Rewrite[Layer]):
    """The backend's quantizer takes a square weight within 1e-4 of a Hadamard matrix for one.

        linear(x, w)  ->  linear(x, w, zeros)

    That is any weight of small enough values. It leaves a layer with a bias alone.
    """

    anchors = ("linear", "convolution", "matmul")
    verb = "guarded"

    def match(self, node: Node, program: Program) -> Layer | None:
        args = arguments(node)
        weight = args["other" if op_name(node) == "matmul" else "weight"]
        if args.get("bias") or program.state_name(weight) is None or len(shape(weight)) < 2:
            return None
        rows, columns, *kernel = shape(weight)
        power_of_two = rows > 0 and rows & (rows - 1) == 0
        if rows != columns or not power_of_two or args.get("groups", 1) != 1:
            return None
        if kernel != ([1, 1] if op_name(node) == "convolution" else []):
            return None
        matrix = program.constant(weight)
        return Layer(node, matrix) if matrix is not None and _is_mistaken(matrix) else None

    def replace(self, layer: Layer, edit: Editor) -> None:
        zeros = edit.constant(layer.matrix.new_zeros(len(layer.matrix)), "bias", sources=())
        if op_name(layer.node) == "matmul":
            weight = edit.constant(layer.matrix.T, "weight", [operand(layer.node, 1)])
            biased = edit.call(torch.ops.aten.linear.default, operand(layer.node), weight, zeros)
        else:
            biased = edit.call_like(layer.node, bias=zeros)
        edit.replace(layer.node, biased)


def _is_mistaken(weight: torch.Tensor) -> bool:
    """Close to a multiple of a Hadamard matrix for the backend, but not for its own size."""
    matrix = weight.flatten(1)
    if matrix[0].max() - matrix[0].min() > 2 * _BACKEND_TOLERANCE or not matrix.any():
        return False  # The first row of a Hadamard matrix is constant.
    hadamard = torch.ones(1, 1)
    while len(hadamard) < len(matrix):
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    scale = matrix[matrix != 0][0].abs()
    error = (matrix - scale * hadamard).abs().max()
    return bool(1e-3 * scale < error <= _BACKEND_TOLERANCE)
