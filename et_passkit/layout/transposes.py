"""Give each node of a delegate its operands in the orders that it was assigned."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from et_passkit.engine import (
    Draft,
    Editor,
    arguments,
    input_qparams,
    is_tensor,
    normalize_axis,
    op_name,
    operand,
    output_qparams,
    shape,
    users,
    value,
)
from et_passkit.engine.internals import CLONE_DIM_ORDER
from et_passkit.engine.ops import STORAGE_TRANSPOSE
from et_passkit.engine.quantization import QuantParams, qparams_of
from et_passkit.engine.sizes import dim_order
from et_passkit.layout import view_permutes
from et_passkit.layout.assignment import Assignment
from et_passkit.layout.constraints import Read
from et_passkit.layout.orders import Order, logical, same_bytes
from et_passkit.layout.rules import LayoutRules

_QUANTIZED = torch.ops.quantized_decomposed


class Transposer:
    """Each form of a tensor is made once, before its first reader, and serves them all."""

    def __init__(self, draft: Draft, rules: LayoutRules, assignment: Assignment) -> None:
        self._draft, self._rules, self._assignment = draft, rules, assignment
        self._forms: dict[tuple[Node, Order], Node] = {}

    def run(self, graph: Graph) -> None:
        nodes, reads = list(graph.nodes), self._assignment.reads
        found = [pair for node in nodes if (pair := view_permutes.find(node, self._rules))]
        for node in nodes:
            for read, order in reads[node]:
                if (form := self._form(read.source, order, node)) is not read.source:
                    _redirect(node, read, form)
        for (source, _), form in self._forms.items():
            if source in self._assignment.constants and form is not source:
                self._draft.editor(form).erase(source)
        for planned in found:
            self._respell(planned.view)
        self._drop_idle_permutes(graph)

    def _form(self, source: Node, order: Order, reader: Node) -> Node:
        rank = len(shape(source))
        if order == logical(len(order)):
            order = logical(rank)  # A lower rank broadcasts correctly in the logical order.
        if order == self._rules.order(source):
            return source
        if (source, order) not in self._forms:
            edit = self._draft.editor(reader)
            made = (
                self._constant(source, order, edit)
                if source in self._assignment.constants
                else None
            )
            if made is None and len(order) > rank:
                made = self._widened(source, order, reader)
            self._forms[source, order] = made or self._converted(source, order, edit)
        return self._forms[source, order]

    def _constant(self, source: Node, order: Order, edit: Editor) -> Node | None:
        """Another weight, laid out ahead of time. Its codes stay codes."""
        leading = len(order) - len(shape(source))
        if op_name(source) == "dequantize":
            codes = self._constant(operand(source), order, edit)
            axis = arguments(source).get("axis")
            moved = (
                {} if axis is None else {"axis": normalize_axis(axis, len(shape(source))) + leading}
            )
            return codes and self._mark(edit.call_like(source, input=codes, **moved), order)
        weight = edit.program.constant(source)
        if weight is None or edit.program.in_branch(source):
            return None
        return self._mark(edit.constant(weight.reshape(*[1] * leading, *weight.shape)), order)

    def _widened(self, source: Node, order: Order, reader: Node) -> Node:
        source, edit = (
            self._form(source, logical(len(shape(source))), reader),
            self._draft.editor(reader),
        )
        leading = [1] * (len(order) - len(shape(source)))
        sizes = (*leading, *shape(source))
        direct = (
            order if same_bytes(sizes, order, sizes, logical(len(order))) else logical(len(order))
        )
        wide = self._inside_quantization(
            source, direct, edit, lambda x: self._reshaped(x, leading, edit)
        )
        return wide if direct == order else self._converted(wide, order, edit)

    def _converted(self, source: Node, order: Order, edit: Editor) -> Node:
        sizes, strides = shape(source), dim_order(value(source))

        def convert(x: Node) -> Node:
            if same_bytes(sizes, self._rules.order(source), sizes, order):
                return self._reshaped(x, [], edit)
            if value(x).is_contiguous():
                node = edit.permute(x, logical(len(order)))
            else:  # A permute would reset the strides that the boundary's dim order comes from.
                node = edit.call(CLONE_DIM_ORDER, x, dim_order=list(strides))
            edit.annotate(
                node, STORAGE_TRANSPOSE, self._rules.stored_permutation(self._mark(node, order))
            )
            return node

        return self._inside_quantization(source, order, edit, convert)

    def _reshaped(self, x: Node, leading: list[int], edit: Editor) -> Node:
        view = edit.reshape(x, [*leading, *_sizes(x, edit)])
        if operand(view) is not x:  # The editor has copied a branch's result.
            self._mark(operand(view), self._rules.order(x))
        return view

    def _inside_quantization(
        self, source: Node, order: Order, edit: Editor, build: Callable[[Node], Node]
    ) -> Node:
        """``build(source)``, between a dequantize and a quantize if the source is quantized."""
        own = self._rules.order(source)

        def step(op: Any, x: Node, on: QuantParams, stored: Order) -> Node:
            return self._mark(edit.call(op.default, x, *on.arguments), stored)

        def requantized(x: Node, on: QuantParams | None, stored: Order) -> Node:
            result = edit.requantize(x, on)
            if on:
                self._mark(operand(result), stored)
            return self._mark(result, stored)

        if on := _qparams_of_codes(source):
            built = self._mark(
                build(step(_QUANTIZED.dequantize_per_tensor, source, on, own)), order
            )
            return step(_QUANTIZED.quantize_per_tensor, built, on, order)
        if on := input_qparams(source):
            return requantized(self._mark(build(source), order), on, order)
        return self._mark(build(requantized(source, output_qparams(source), own)), order)

    def _respell(self, view: Node) -> None:
        pair = view_permutes.find(view, self._rules)
        assert pair is not None
        first, last = sorted((view, pair.permute))
        if self._rules.order(operand(view) if first is view else view) != pair.outer:
            return
        edit, previous = self._draft.editor(last), last.prev
        result = self._mark(view_permutes.respell(pair, edit), self._rules.order(last))
        node = result
        while (node := node.prev) is not previous:
            if is_tensor(node):
                self._mark(node, logical(len(shape(node))))
        edit.replace(last, result)

    def _drop_idle_permutes(self, graph: Graph) -> None:
        """Respelling a pair may leave a permute that changes neither the axes nor their order."""
        for node in [node for node in graph.nodes if op_name(node) == "permute"]:
            source, edit = operand(node), self._draft.editor(node)
            idle = tuple(arguments(node)["dims"]) == logical(len(shape(node)))
            if (
                node in self._assignment.reads
                or not idle
                or self._rules.order(node) != self._rules.order(source)
            ):
                continue
            if input_qparams(source) and input_qparams(source) == output_qparams(node):
                for quantize in users(node):
                    edit.replace(quantize, operand(source))
            else:
                edit.replace(node, source)

    def _mark(self, node: Node, order: Order) -> Node:
        node.meta[self._rules.key] = order
        return node


def _sizes(node: Node, edit: Editor) -> list[int | Node]:
    return [edit.size(node, dim) for dim in range(len(shape(node)))]


def _qparams_of_codes(node: Node) -> QuantParams | None:
    if op_name(node) == "quantize":
        return qparams_of(node)
    readers = (
        user for user in users(node) if op_name(user) == "dequantize" and operand(user) is node
    )
    return next(filter(None, map(input_qparams, readers)), None)


def _redirect(node: Node, read: Read, form: Node) -> None:
    def swap(argument: Any) -> Any:
        return map_arg(argument, lambda source: form if source is read.source else source)

    if read.position is None:
        node.replace_input_with(read.source, form)
    elif node.op == "output":
        returned: Any = node.args[0]
        node.args = (
            tuple(form if i == read.position else item for i, item in enumerate(returned)),
        )
    elif read.position < len(node.args):
        node.update_arg(read.position, swap(node.args[read.position]))
    else:
        node.kwargs = swap(node.kwargs)
