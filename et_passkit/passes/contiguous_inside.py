"""``core.contiguous_inside``"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import (
    Draft,
    Editor,
    GraphPass,
    Program,
    is_pointwise,
    is_tensor,
    op_name,
    operand,
    users,
    value,
)
from et_passkit.engine.sizes import dim_order, example_size, plain_order
from et_passkit.engine.values import fake_mode, infer

_INDIFFERENT = ("to", "clone", "output", "sym_size")


@dataclass(frozen=True)
class ContiguousInside(GraphPass):
    """Many kernels take only row-major tensors. The inputs and outputs keep their order.

        f(x channels-last)  ->  channels_last(f(contiguous(x)))

    Attributes:
        spares: The operators, and perhaps ``pointwise``, that take channels-last activations. A
            graph in which no other reads one stays as it is.
        delegates_copies: The backend takes a ``to`` that changes the order, unless that reads a
            dequantize. Any other copy is a ``clone``, which stays on the CPU.
        spares_quantized: The backend takes quantized operators in any order. A quantized graph
            stays as it is, unless it leaves a permute in float, which the runtime would refuse.
    """

    spares: Sequence[str] = ()
    delegates_copies: bool = False
    spares_quantized: bool = False

    def run(self, draft: Draft) -> None:
        program = draft.program
        strided = [node for node in program.graph.nodes if _is_strided(node)]
        misread = [u for node in strided for u in users(node) if not self._takes(u, node, program)]
        if self.spares_quantized and program.is_quantized:
            misread = list(filter(_is_float_permute, misread))
        if not misread:
            return
        readers = program.find({"as_strided", "sym_stride"})
        if len(program.modules()) > 1 or any(_is_strided(node.args[0]) for node in readers):
            draft.remark(misread[0], "not made contiguous: a branch or an operator reads strides")
            return
        draft.open()
        program, mode = draft.program, fake_mode(draft.program)
        nodes, output = list(program.graph.nodes), program.graph.output_node()
        for node in dict.fromkeys(filter(_is_strided, program.outputs())):
            if list(order := plain_order(value(node))) != sorted(order):  # Else the same bytes.
                last = torch.channels_last if len(order) == 4 else torch.channels_last_3d
                output.replace_input_with(node, self._copy(draft.editor(output), node, last))
        for node in nodes:
            if node.op == "call_function":
                if node.kwargs.get("dim_order"):
                    node.update_kwarg("dim_order", list(range(value(node).dim())))
                if node.kwargs.get("memory_format"):
                    node.update_kwarg("memory_format", torch.contiguous_format)
                node.meta["val"] = infer(node, mode)
            elif _is_strided(node) and (readers := users(node)):
                edit, weight = draft.editor(min(readers)), program.constant(node)
                if weight is None:
                    plain = self._copy(edit, node, torch.contiguous_format)
                else:
                    plain = edit.constant(_stored(weight, torch.contiguous_format), "rows", [node])
                for reader in readers:
                    reader.replace_input_with(node, plain)
        draft.rewrites += 1

    def _copy(self, edit: Editor, node: Node, order: torch.memory_format) -> Node:
        source = node
        while op_name(source) == "clone":  # A backend drops those.
            source = operand(source)
        is_delegated = self.delegates_copies and op_name(source) != "dequantize"
        return edit.emit(_stored if is_delegated else _cloned, node, order)

    def _takes(self, user: Node, node: Node, program: Program) -> bool:
        if program.is_constant(node):
            return False
        operands = filter(is_tensor, user.all_input_nodes)
        is_alike = all(_is_strided(n) or example_size(value(n).numel()) == 1 for n in operands)
        name = "pointwise" if is_pointwise(user) and is_alike else op_name(user)
        return op_name(user) in _INDIFFERENT or name in self.spares


def _is_strided(node: object) -> bool:
    if not (isinstance(node, Node) and is_tensor(node)):
        return False
    return list(order := dim_order(value(node))) != sorted(order)


def _is_float_permute(node: Node) -> bool:
    return op_name(node) == "permute" and any(op_name(u) != "quantize" for u in users(node))


def _stored(x: Tensor, order: torch.memory_format) -> Tensor:
    return x.to(memory_format=order, copy=True)


def _cloned(x: Tensor, order: torch.memory_format) -> Tensor:
    return x.clone(memory_format=order)
