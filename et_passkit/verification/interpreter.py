"""Call a program as the runtime would, on private copies of whatever it changes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.internals import ASSERT_SCALAR, pytree
from et_passkit.engine.ops import op_name, operand, value
from et_passkit.engine.program import Program, is_real
from et_passkit.engine.sizes import Binding, dim_order, evaluate
from et_passkit.verification.evaluator import Budget, CannotRun, Evaluator, Hook, Semantics
from et_passkit.verification.samples import EXAMPLE, Sample

# The second call sees the state that the first left, and the third shows whether it accumulates.
_STATEFUL_CALLS = 3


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
        strided_views: The views of data that is not in row-major order.
        iterations: How many the program's loops took.
    """

    calls: list[dict[str, Result]] = field(default_factory=list)
    stale: dict[Node, str] = field(default_factory=dict)
    strided_views: set[Node] = field(default_factory=set)
    iterations: int = 0


def trace(program: Program, semantics: Semantics, sample: Sample, audits: bool = False) -> Trace:
    """With ``audits``, also fill in `Trace.stale` and `Trace.strided_views`."""
    found, state = Trace(), _initial_state(program)
    if audits:
        # A kernel may carry floats where its backend keeps a wide accumulator.
        auditor = _auditor(found, sample.binding, checks_dtype=not semantics.kernels)
        semantics = replace(semantics, hooks=(auditor, *semantics.hooks))
    semantics = replace(semantics, left_out=sample.left_out)
    if sample.injected:
        # Ahead of the meanings, which apply what was fused into a layer.
        semantics = replace(semantics, hooks=(sample.inject, *semantics.hooks))
    budget = Budget(sample.loop_limit, is_generated=not sample.is_example)
    evaluator = Evaluator(program.module, semantics, state, budget)
    for call in range(1 if program.mutated.isdisjoint(state) else _STATEFUL_CALLS):
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(call)
            found.calls.append(_call(program, evaluator, sample, state))
    found.iterations = budget.spent
    return found


class Eager:
    """A program as a function from flat inputs to flat outputs. It keeps state of its own.

    Attributes:
        is_random: Whether a call so far drew random numbers.
        changed_inputs: By position, what the latest call left in the inputs that it changes.
        changed_state: What it left in the buffers that it changes.
    """

    def __init__(
        self, program: Program, semantics: Semantics | None = None, stored: Any = None
    ) -> None:
        """``stored`` has tensors by name, to use in place of the program's."""
        self.program, self._semantics = program, (semantics or Semantics()).with_kernel(_unasserted)
        self._state = _initial_state(program) | dict(stored or {})
        self.is_random = False
        self.changed_inputs: dict[int, torch.Tensor] = {}
        self.changed_state: list[torch.Tensor] = []

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        sample = Sample(EXAMPLE, tuple(inputs), {}).as_declared_by(self.program)
        budget = Budget(sample.loop_limit, is_generated=False)
        evaluator = Evaluator(self.program.module, self._semantics, self._state, budget)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            seeded = torch.default_generator.manual_seed(0).get_state()
            results = _call(self.program, evaluator, sample, self._state)
            self.is_random |= not torch.equal(seeded, torch.default_generator.get_state())
        named = [(name.split(" ", 1), result.value) for name, result in results.items()]
        self.changed_inputs = {int(key): item for (kind, key), item in named if kind == "input"}
        self.changed_state = [item for (kind, _), item in named if kind == "buffer"]
        return [item for (kind, _), item in named if kind == "output"]


def _unasserted(node: Node, args: Any, kwargs: Any) -> Any:
    """The runtime drops these. Export derives some from a dynamic size being at least 2."""
    return None if node.target is ASSERT_SCALAR else NotImplemented


def _initial_state(program: Program) -> dict[str, Any]:
    state = {}
    for node in weight_nodes(program):
        name, stored = str(program.state_name(node)), program.stored(node)
        if isinstance(stored, torch.Tensor) and not is_real(stored) and node.users:
            raise CannotRun(node, f"the weight {name} is fake")
        state[name] = stored.detach().clone() if name in program.mutated else stored
    return state


def _call(
    program: Program, evaluator: Evaluator, sample: Sample, state: dict[str, Any]
) -> dict[str, Result]:
    inputs = dict(zip(program.user_inputs(), map(_private, sample.values), strict=True))
    placeholders = program.graph.find_nodes(op="placeholder")
    given = [inputs[n] if n in inputs else state[str(program.state_name(n))] for n in placeholders]
    returned = pytree.tree_leaves(evaluator(*given))

    # As the runtime does: write state back in place, and only then let the caller read.
    held = state | {node.name: item for node, item in inputs.items()}
    outputs, sources = [], {}
    for node, item, target in zip(program.outputs(), returned, program.write_backs(), strict=True):
        if target is None:
            # A float from item() has been rounded like the tensor that it came from.
            outputs.append((node, torch.tensor(item) if isinstance(item, float) else item))
        elif node not in sample.left_out:
            held[target].copy_(item)
            sources[target] = node

    owners = {_memory(item): "a weight" for item in state.values()}
    results = {}
    for name in sorted(program.mutated & state.keys() - _idle_state(program, sample)):
        owners[_memory(state[name])] = f"buffer {name}"
        # Flat, since no caller sees the sizes of state.
        results[f"buffer {name}"] = Result(_private(state[name]).flatten(), sources.get(name))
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


def _idle_state(program: Program, sample: Sample) -> set[str | None]:
    nodes = weight_nodes(program) if sample.left_out else ()
    return {program.state_name(n) for n in nodes if n.users.keys() <= sample.left_out.keys()}


def _auditor(found: Trace, binding: Binding, checks_dtype: bool) -> Hook:
    def audit(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if op_name(node) == "view" and not operands[operand(node)].is_contiguous():
            found.strided_views.add(node)
        if problem := _disagreement(value(node), result, binding, checks_dtype):
            found.stale[node] = problem
        return result

    return audit


def _disagreement(fake: Any, real: Any, binding: Binding, checks_dtype: bool) -> str | None:
    if isinstance(fake, list | tuple) and isinstance(real, list | tuple):
        problems = (
            _disagreement(*pair, binding, checks_dtype) for pair in zip(fake, real, strict=False)
        )
        return next(filter(None, problems), None)
    if not isinstance(real, torch.Tensor):
        return None
    if isinstance(fake, torch.Tensor) and fake.dim() == real.dim():
        sizes = zip(fake.shape, real.shape, strict=True)
        fits = all(evaluate(size, binding) in (actual, None) for size, actual in sizes)
        if fits and (fake.dtype == real.dtype or not checks_dtype):
            return None
    said = f"{fake.dtype}{list(fake.shape)}" if isinstance(fake, torch.Tensor) else repr(fake)
    return f"says {said}, but the result is {real.dtype}{list(real.shape)}"


def node_values(program: Program, semantics: Semantics, sample: Sample) -> dict[Node, torch.Tensor]:
    """The first value of each tensor that is computed, as far as the program can be run."""
    found: dict[Node, torch.Tensor] = {}

    def record(node: Node, operands: Mapping[Node, Any], result: Any) -> Any:
        if isinstance(result, torch.Tensor) and node not in found:
            found[node] = result.clone()
        return result

    with contextlib.suppress(CannotRun):
        trace(program, semantics.with_hook(record), sample)
    return found


def _private(item: Any) -> Any:
    return item.detach().clone() if isinstance(item, torch.Tensor) else item


def _memory(item: Any) -> Any:
    return item.untyped_storage() if isinstance(item, torch.Tensor) and item.numel() else None
