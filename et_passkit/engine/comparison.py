"""Find out what a pass changed, whatever it says itself."""

from __future__ import annotations

import itertools
import operator
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from et_passkit.engine import internals
from et_passkit.engine.annotations import annotations_of, directives_of
from et_passkit.engine.ops import is_pointwise, is_tensor, passes_on, spelling, value
from et_passkit.engine.program import Program, is_real
from et_passkit.engine.provenance import locate
from et_passkit.engine.sizes import dim_order
from et_passkit.reporting.records import Hunk, NodeView


def same_tensor(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not (is_real(first) and is_real(second)):
        return False
    if (first.dtype, first.shape, first.stride()) != (second.dtype, second.shape, second.stride()):
        return False
    if internals.share_memory(first, second):
        return True
    return torch.equal(_bytes_of(first), _bytes_of(second))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    row = tensor.detach().flatten()  # This may keep a step, even for one element.
    dense = row if row.stride() == (1,) else row.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)


def same_program(first: Program, second: Program) -> bool:
    """Whether two programs have the same nodes, wiring, annotations and weights."""
    if first.write_backs() != second.write_backs():
        return False
    twins: dict[Node, Node] = {}
    for one, other in itertools.zip_longest(first.nodes(), second.nodes()):
        if one is None or other is None or _key(one, first) != _key(other, second):
            return False
        twins[one] = other
        if [twins[source] for source in operands_of(one)] != operands_of(other):
            return False
        if _weight_differs(one, first, other, second):
            return False
        if repr(directives_of(one)) != repr(directives_of(other)):
            return False
    return True


@dataclass(frozen=True)
class Difference:
    """``pairs`` maps each node after a pass to the same node before it, where there is one."""

    before: Program
    after: Program
    pairs: dict[Node, Node]

    @classmethod
    def between(cls, before: Program, after: Program) -> Difference:
        """Pair nodes that look the same, by name where that is possible, else in order."""
        pairs: dict[Node, Node] = {}
        for old_module, module in zip(before.modules(), after.modules(), strict=False):
            named = {node.name: node for node in old_module.graph.nodes}
            for node in module.graph.nodes:
                twin = named.get(node.name)
                if twin and (_is_copy(twin, node) or _key(twin, before) == _key(node, after)):
                    pairs[node] = twin
        kept = set(pairs.values())
        waiting: dict[Hashable, deque[Node]] = defaultdict(deque)
        for node in (node for node in before.nodes() if node not in kept):
            waiting[_key(node, before)].append(node)
        for node in [node for node in after.nodes() if waiting and node not in pairs]:
            if twins := waiting.get(_key(node, after)):
                pairs[node] = twins.popleft()
        for node, twin in list(pairs.items()):
            if _weight_differs(twin, before, node, after):
                pairs.pop(node, None)
                for user in node.users:
                    pairs.pop(user, None)
            elif _sums_in_another_order(twin, node):
                pairs.pop(node, None)
        return cls(before, after, pairs)

    def removed(self) -> list[Node]:
        kept = set(self.pairs.values())
        return [node for node in self.before.nodes() if node not in kept]

    def operator_counts(self) -> tuple[dict[str, int], dict[str, int]]:
        """How many more and how many fewer calls there are of each operator."""
        old = Counter(spelling(node) for node in self.removed() if node.op == "call_function")
        new = Counter(spelling(node) for node in _calls(self.after) if node not in self.pairs)
        return dict(sorted((new - old).items())), dict(sorted((old - new).items()))

    def hunks(self) -> Iterator[Hunk]:
        """Runs of changed calls, each side cut at the same unchanged node."""
        kept = set(self.pairs.values())
        runs: dict[Node | None, tuple[list[Node], list[Node]]] = {}
        last = None
        for node in _calls(self.before):
            if node in kept:
                last = node
            else:
                runs.setdefault(last, ([], []))[0].append(node)
        last = None
        for node in _calls(self.after):
            if node in self.pairs:
                last = self.pairs[node]
            else:
                runs.setdefault(last, ([], []))[1].append(node)
        for old, new in runs.values():
            location = next(filter(None, map(locate, old + new)), None)
            yield Hunk(tuple(map(_view, old)), tuple(map(_view, new)), location)


def _calls(program: Program) -> Iterator[Node]:
    return (node for node in program.nodes() if node.op == "call_function")


def _is_copy(old: Node, new: Node) -> bool:
    """A shortcut for most nodes: the fork made this one, and nothing has touched it since."""
    return (
        old.target == new.target
        and old.meta.keys() == new.meta.keys()
        and all(map(operator.is_, old.meta.values(), new.meta.values()))
        and str((old.args, old.kwargs)) == str((new.args, new.kwargs))
    )


def _weight_differs(one: Node, first: Program, other: Node, second: Program) -> bool:
    if first.state_name(one) is None or not isinstance(first.stored(one), torch.Tensor):
        return False
    return not same_tensor(first.stored(one), second.stored(other))


def operands_of(node: Node) -> list[Node]:
    """The nodes among its arguments, in order and with repeats."""
    found: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), found.append)
    return found


def _key(node: Node, program: Program) -> Hashable:
    """All that a node is, apart from its name and from which activations it reads."""
    annotations = repr(annotations_of(node))
    if node.op == "call_function":
        operands = literals(node, program.state_name)
        return node.target, operands, _type(value(node)), node.meta.get("debug_handle"), annotations
    name = program.state_name(node)
    if name is not None and isinstance(program.stored(node), GraphModule):
        name = None  # A replay renames the bodies of branches.
    return (
        node.op,
        name,
        literals(node, program.state_name) if node.op == "output" else "",
        annotations,
    )


def literals(node: Node, describe: Any) -> str:
    """A node's arguments as text, each operand replaced by ``describe(operand)``."""

    def text(argument: Any) -> str:
        if isinstance(argument, Node):
            return f"%{describe(argument) if value(argument) is not None else None}"
        if isinstance(argument, list | tuple):
            return f"[{','.join(map(text, argument))}]"
        return repr(argument)

    return text(node.args) + "".join(f"{key}={text(item)}" for key, item in node.kwargs.items())


def _type(result: Any) -> str:
    if isinstance(result, torch.Tensor):
        return f"{str(result.dtype).removeprefix('torch.')}{list(result.shape)}"
    if isinstance(result, list | tuple):
        return f"({', '.join(map(_type, result))})"
    return type(result).__name__


def _view(node: Node) -> NodeView:
    def is_literal(argument: Any) -> bool:
        many = isinstance(argument, list | tuple)
        return not any(isinstance(item, Node) for item in (argument if many else [argument]))

    details = [str(argument) for argument in node.args if is_literal(argument)]
    named = node.kwargs | annotations_of(node)
    details += [f"{key}={item}" for key, item in named.items() if is_literal(item)]
    inputs = tuple(source.name for source in node.all_input_nodes)
    return NodeView(node.name, spelling(node), inputs, _type(value(node)), ", ".join(details))


def _sums_in_another_order(old: Node, new: Node) -> bool:
    """PyTorch picks a kernel by its operand's strides, and each rounds in its own way."""
    if new.op != "call_function" or is_pointwise(new) or passes_on(new):
        return False
    operands = [node.args[0] for node in (old, new) if node.args and is_tensor(node.args[0])]
    return len({dim_order(value(operand)) for operand in operands}) > 1  # type: ignore[arg-type]
