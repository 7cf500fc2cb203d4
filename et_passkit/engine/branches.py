"""The graphs inside a graph: the bodies of branches, loops and other higher-order operators."""

from __future__ import annotations

import copy
from collections.abc import Callable
from operator import attrgetter, getitem
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node


def graph_modules(root: GraphModule) -> list[GraphModule]:
    """A module, then the bodies inside it at any depth."""
    found = [root]
    for module in found:
        found += (child for child in module.children() if isinstance(child, GraphModule))
    return found


def bodies(node: Node) -> list[GraphModule]:
    """The graphs that a higher-order operator is given."""
    attributes = (source for source in node.all_input_nodes if source.op == "get_attr")
    found = (attrgetter(str(source.target))(node.graph.owning_module) for source in attributes)
    return [body for body in found if isinstance(body, GraphModule)]


def is_chosen_result(node: Any) -> bool:
    """Whether it is a result of ``cond``, of which the runtime cannot take a view.

    It points to the result of the branch that ran, and a view reads the place that was planned.
    """
    is_item = isinstance(node, Node) and node.target is getitem
    return is_item and node.args[0].target is torch.ops.higher_order.cond


class BranchInterpreter(Interpreter):
    """An interpreter that also interprets bodies, so that a subclass sees every node that runs.

    Calling it runs the graph on a flat list of placeholders' values.
    """

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def __call__(self, *inputs: Any) -> Any:
        return self.run(*inputs, enable_io_processing=False)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        return self._for_body(found) if isinstance(found, GraphModule) else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.cond:  # Its eager kernel would take only real modules.
            predicate, if_true, if_false, operands = args
            return (if_true if predicate else if_false)(*operands)
        return target(*args, **kwargs)

    def _for_body(self, body: GraphModule) -> Callable[..., Any]:
        twin = copy.copy(self)
        BranchInterpreter.__init__(twin, body)
        return lambda *inputs: twin(*inputs)
