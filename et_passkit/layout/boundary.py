"""A pass that makes a program's own inputs and outputs channels-last."""

from __future__ import annotations

import torch
from torch.fx import Node

from et_passkit.engine import (
    Draft,
    Editor,
    GraphPass,
    input_qparams,
    is_tensor,
    op_name,
    operand,
    shape,
    users,
    value,
)
from et_passkit.engine.internals import CLONE_DIM_ORDER, pytree
from et_passkit.engine.sizes import dim_order
from et_passkit.engine.values import infer
from et_passkit.layout.orders import CHANNELS_LAST, Order, logical, same_bytes


class ChannelsLastBoundary(GraphPass):
    """Make a program's 4-D inputs and outputs channels-last. This changes its interface.

    Each gets a copy to or from its old order, on the inside of any quantization, where a backend
    that works channels-last can cancel it.
    """

    def run(self, draft: Draft) -> None:
        draft.open()
        program = draft.program
        for node in program.user_inputs():
            if _is_planar(node) and node.users and node.name not in program.mutated:
                self._convert_input(node, draft)
                draft.rewrites += 1
        output = program.graph.output_node()
        returned = program.outputs()
        for position, target in enumerate(program.write_backs()):
            if target is None and _is_planar(node := returned[position]):
                returned[position] = _converted_output(node, draft.editor(output))
                draft.rewrites += 1
        output.args = (tuple(returned),)
        if program.exported and program.exported.example_inputs and draft.rewrites:
            examples, spec = pytree.tree_flatten(program.exported.example_inputs)
            for position, node in enumerate(program.user_inputs()):
                if is_tensor(node) and dim_order(value(node)) == CHANNELS_LAST:
                    examples[position] = _channels_last(examples[position])
            program.exported.example_inputs = pytree.tree_unflatten(examples, spec)

    def _convert_input(self, node: Node, draft: Draft) -> None:
        mode = value(node).fake_mode
        with mode:
            node.meta["val"] = _channels_last(value(node))
        pending = [node]
        while pending:
            source = pending.pop()
            readers = []
            for user in users(source):
                if op_name(user) in ("quantize", "dequantize") and op_name(source) != "dequantize":
                    user.meta["val"] = infer(user, mode)
                    pending.append(user)
                elif op_name(user) != "sym_size":
                    readers.append(user)
            if readers:
                edit = draft.editor(min(readers))
                planar = edit.requantize(_copy(edit, source, logical(4)), input_qparams(source))
                for reader in readers:
                    reader.replace_input_with(source, planar)


def _converted_output(node: Node, edit: Editor) -> Node:
    copy, source = _copy(edit, node, CHANNELS_LAST), node
    while op_name(source) in ("quantize", "dequantize"):
        source = operand(source)
    if "custom" in source.meta:  # A partitioner takes only what its quantizer has marked there.
        edit.annotate(copy, "custom", dict(source.meta["custom"]))
    return edit.requantize(copy, input_qparams(node))


def _is_planar(node: Node) -> bool:
    """Whether a node is a row-major image whose bytes would be different channels-last."""
    if not is_tensor(node) or dim_order(value(node)) != logical(4):
        return False
    return not same_bytes(shape(node), logical(4), shape(node), CHANNELS_LAST)


def _copy(edit: Editor, node: Node, order: Order) -> Node:
    return edit.call(CLONE_DIM_ORDER, node, dim_order=list(order))


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.channels_last)
