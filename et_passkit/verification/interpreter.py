"""Run a program node by node, on private copies of whatever it changes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from et_passkit.engine import aliasing
from et_passkit.engine.internals import pytree
from et_passkit.engine.ops import is_random, op_name, spelling, value
from et_passkit.engine.program import Program, is_real
from et_passkit.engine.sizes import dim_order, evaluate
from et_passkit.errors import one_line
from et_passkit.verification.samples import Sample

Hook = Callable[[Node, Mapping[Node, Any], Any], Any]
"""``hook(node, operands, value)`` gives the value that a call is to have instead."""

_STATEFUL_CALLS = 3


class CannotRun(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(reason)
        self.node = node


@dataclass(frozen=True)
class Result:
    """Something that a caller can see after a call: an output, an input or a buffer."""

    value: Any
    node: Node | None = None
    order: tuple[int, ...] = ()
    aliases: frozenset[str] = frozenset()


@dataclass
class Trace:
    """All that is compared of a program on one sample.

    Attributes:
        calls: For each consecutive call, its results by description.
        stale: The nodes whose ``meta["val"]`` disagrees with their result, and how.
        misread: The views of data that is not in row-major order.
    """

    calls: list[dict[str, Result]] = field(default_factory=list)
    stale: dict[Node, str] = field(default_factory=dict)
    misread: set[Node] = field(default_factory=set)


class Interpreter:
    """With ``dense``, kernels get fresh row-major operands, so strides cannot affect rounding."""

    def __init__(self, program: Program, hooks: Sequence[Hook] = (), dense: bool = False) -> None:
        self._program = program
        self._hooks = hooks
        self._dense = dense
        self._dying: dict[Graph, dict[Node, list[Node]]] = {}

    def trace(self, sample: Sample) -> Trace:
        program = self._program
        self._trace, self._binding = Trace(), sample.binding
        state = self._initial_state()
        stateful = not program.mutated.isdisjoint(state)
        for call in range(_STATEFUL_CALLS if stateful else 1):
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(call)
                self._trace.calls.append(self._call(sample.values, state))
        return self._trace

    def _initial_state(self) -> dict[str, Any]:
        program, state = self._program, {}
        for node in (
            n for op in ("placeholder", "get_attr") for n in program.graph.find_nodes(op=op)
        ):
            if (name := program.state_name(node)) is None:
                continue
            stored = program.stored(node)
            if isinstance(stored, torch.Tensor) and not is_real(stored) and node.users:
                raise CannotRun(node, f"the weight {name} is fake")
            state[name] = stored.detach().clone() if name in program.mutated else stored
        return state

    def _call(self, values: Sequence[Any], state: dict[str, Any]) -> dict[str, Result]:
        program = self._program
        inputs = dict(zip(program.user_inputs(), map(_private, values), strict=True))
        placeholders = program.graph.find_nodes(op="placeholder")
        given = [
            inputs[n] if n in inputs else state[str(program.state_name(n))] for n in placeholders
        ]
        returned = pytree.tree_leaves(self._run(program.module, given, state))

        # As the runtime does: write state back in place, and only then let the caller read.
        held = state | {node.name: item for node, item in inputs.items()}
        outputs, sources = [], {}
        for node, item, target in zip(
            program.outputs(), returned, program.write_backs(), strict=True
        ):
            if target is None:
                outputs.append((node, item))
            else:
                held[target].copy_(item)
                sources[target] = node

        owners = {_memory(item): "a weight" for item in state.values()}
        results = {}
        for name in sorted(program.mutated & state.keys()):
            owners[_memory(state[name])] = f"buffer {name}"
            results[f"buffer {name}"] = Result(_private(state[name]), sources.get(name))
        for position, (node, item) in enumerate(inputs.items()):
            owners[_memory(item)] = f"input {position}"
            if node.name in program.mutated:
                results[f"input {position}"] = Result(item, sources.get(node.name))
        owners.pop(None, None)
        for position, (node, item) in enumerate(outputs):
            memory = _memory(item)
            shared = {f"output {i}" for i in range(position) if _memory(outputs[i][1]) is memory}
            aliases = (
                frozenset(shared | {owners.get(memory, "")}) - {""}
                if memory is not None
                else frozenset()
            )
            order = dim_order(item) if isinstance(item, torch.Tensor) else ()
            kept = _private(item) if memory in owners else item
            results[f"output {position}"] = Result(
                kept, node if isinstance(node, Node) else None, order, aliases
            )
        return results

    def _run(self, module: GraphModule, inputs: Sequence[Any], state: Mapping[str, Any]) -> Any:
        graph = module.graph
        known = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        dying = self._last_uses(graph)
        for node in graph.nodes:
            if node.op == "output":
                return map_arg(node.args[0], known.__getitem__)
            if node.op == "get_attr":
                found = (
                    state[node.target] if node.target in state else attrgetter(node.target)(module)
                )
                known[node] = self._as_function(found) if isinstance(found, GraphModule) else found
            elif node.op != "placeholder":
                try:
                    known[node] = self._evaluate(node, known)
                except CannotRun:
                    raise
                except Exception as error:
                    reason = f"{spelling(node)} at {node.name} cannot run ({one_line(error)})"
                    raise CannotRun(node, reason) from error
            for dead in dying.get(node, ()):
                del known[dead]
        raise AssertionError("a graph ends in an output node")

    def _as_function(self, body: GraphModule) -> Callable[..., Any]:
        return lambda *inputs: self._run(body, inputs, {})

    def _evaluate(self, node: Node, known: dict[Node, Any]) -> Any:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
        name = op_name(node)
        if node.op == "call_module" and node.target == "_guards_fn":
            return None
        if node.op != "call_function":
            raise CannotRun(node, f"{node.name} calls a module or method, which may hold state")
        if name == "view" and not args[0].is_contiguous():
            self._trace.misread.add(node)
        if name == "cond":
            result = args[1 if args[0] else 2](*args[3])
        else:
            result = node.target(*args, **kwargs)  # type: ignore[operator]
            if self._dense:
                result = _recomputed_densely(node, args, kwargs, result)
        if problem := self._disagreement(value(node), result):
            self._trace.stale[node] = problem
        for hook in self._hooks:
            result = hook(node, known, result)
        return result

    def _disagreement(self, fake: Any, real: Any) -> str | None:
        if isinstance(fake, list | tuple) and isinstance(real, list | tuple):
            return next(filter(None, map(self._disagreement, fake, real)), None)
        if not isinstance(real, torch.Tensor):
            return None
        if isinstance(fake, torch.Tensor) and fake.dtype == real.dtype and fake.dim() == real.dim():
            sizes = zip(fake.shape, real.shape, strict=True)
            if all(evaluate(size, self._binding) in (actual, None) for size, actual in sizes):
                return None
        said = f"{fake.dtype}{list(fake.shape)}" if isinstance(fake, torch.Tensor) else repr(fake)
        return f"says {said}, but the result is {real.dtype}{list(real.shape)}"

    def _last_uses(self, graph: Graph) -> dict[Node, list[Node]]:
        if graph not in self._dying:
            last = {source: node for node in graph.nodes for source in node.all_input_nodes}
            self._dying[graph] = {}
            for source, node in last.items():
                self._dying[graph].setdefault(node, []).append(source)
        return self._dying[graph]


def node_values(
    program: Program, hooks: Sequence[Hook], sample: Sample
) -> dict[Node, torch.Tensor]:
    """The first value of each tensor that is computed, as far as the program can be run."""
    found: dict[Node, torch.Tensor] = {}

    def record(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if isinstance(result, torch.Tensor) and node not in found:
            found[node] = result.clone()
        return result

    with contextlib.suppress(CannotRun):
        Interpreter(program, [*hooks, record]).trace(sample)
    return found


def _private(item: Any) -> Any:
    return item.detach().clone() if isinstance(item, torch.Tensor) else item


def _memory(item: Any) -> Any:
    return item.untyped_storage() if isinstance(item, torch.Tensor) and item.numel() else None


def _recomputed_densely(node: Node, args: Any, kwargs: Any, result: Any) -> Any:
    """Overwrite a fresh result, which keeps its strides, with one from row-major operands."""
    if aliasing.viewed(node) or aliasing.written(node) or is_random(node):
        return result
    if not isinstance(value(node), torch.Tensor | tuple | list) or op_name(node) == "as_strided":
        return result
    dense = pytree.tree_map_only(
        torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), (args, kwargs)
    )
    again = node.target(*dense[0], **dense[1])  # type: ignore[operator]
    for kept, fresh in zip(pytree.tree_leaves(result), pytree.tree_leaves(again), strict=True):
        if isinstance(kept, torch.Tensor):
            kept.copy_(fresh)
    return result
