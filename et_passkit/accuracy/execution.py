"""Run an edge program inside a `Worker`: on the ExecuTorch runtime, and on plugins' simulators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.lowered_backend_module import LoweredBackendModule
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from et_passkit.accuracy import runtime
from et_passkit.accuracy.isolation import CAN_FORK
from et_passkit.accuracy.views import with_views_that_fit
from et_passkit.engine import forks
from et_passkit.engine.internals import pytree, unchecked_manager
from et_passkit.engine.ops import is_tensor, op_name, operand, value
from et_passkit.engine.program import Program
from et_passkit.running.subgraph import extract_subgraph
from et_passkit.toolchain.parts import DelegateSimulator, LoweredMethod
from et_passkit.toolchain.ranges import ranges_kept
from et_passkit.verification.evaluator import Budget, Evaluator, Semantics
from et_passkit.verification.samples import stored_as

Function = Callable[[Sequence[Any]], list[Any]]
"""From flat inputs to flat outputs."""
_Segment = Callable[[Mapping[Node, Any]], dict[Node, Any]]
"""From the values so far to those that it adds."""
Simulated = Mapping[Node, DelegateSimulator]
DELEGATE = "executorch_call_delegate"
_FORK_SAFE = {"XnnpackBackend"}  # ExecuTorch makes its thread pool anew after a fork.
_LOOP_LIMIT = 2**62  # The user's own inputs may loop as long as they do on the device.


def delegate_of(call: Node) -> LoweredBackendModule:
    return attrgetter(str(operand(call).target))(call.graph.owning_module)


def delegates_of(program: Program) -> list[LoweredBackendModule]:
    return list(map(delegate_of, program.find({DELEGATE})))


def runtime_has(delegate: LoweredBackendModule) -> bool:
    return Runtime.get().backend_registry.is_available(delegate.backend_id)


def on_runtime(method: LoweredMethod, in_fork: bool = False) -> Function:
    """Serialise a method and load it. The inputs that it changes come first in the result."""
    program = Program(method.program)
    is_safe = not in_fork or {d.backend_id for d in delegates_of(program)} <= _FORK_SAFE
    load = runtime.load if is_safe else partial(runtime.afresh, runtime.load)
    run = load(method.serialise().buffer, method.name, method.earlier)
    fakes = list(map(value, program.user_inputs()))
    return lambda inputs: run(list(map(stored_as, inputs, fakes)))


def plain_method(program: ExportedProgram, name: str = "forward") -> LoweredMethod:
    """With no vendor's steps in its serialisation. A backend may run under no other ``name``."""

    def serialise(config: ExecutorchBackendConfig) -> ExecutorchProgramManager:
        with ranges_kept(program):
            return unchecked_manager({name: forks.runnable_copy(program)}).to_executorch(config)

    config = ExecutorchBackendConfig([InitializedMutableBufferPass([""])])
    return LoweredMethod(name, program, lambda: with_views_that_fit(serialise, config))


class Execution:
    """Calls a program, and keeps its state. The inputs that it changes come first in the result.

    ``simulated`` gives the simulator for each delegate call that the runtime is not to make. With
    ``in_pytorch``, the operators around those run on PyTorch's kernels, not on the runtime's.
    """

    def __init__(
        self, program: Program, simulated: Simulated, in_pytorch: bool, method: str = "forward"
    ) -> None:
        self._program, self._simulated = program, simulated
        self._state = {
            name: program.stored(node).detach().clone()
            for node in program.graph.find_nodes(op="placeholder")
            if (name := program.state_name(node)) in program.mutated
        }
        self._segments = [] if in_pytorch else self._split(method)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        program = self._program
        env = dict(zip(program.user_inputs(), inputs, strict=True))
        placeholders = program.graph.find_nodes(op="placeholder")
        for node in placeholders:
            if name := program.state_name(node):
                env[node] = self._state.get(name, program.stored(node))
        if self._segments:
            for segment in self._segments:
                env |= segment(env)
            results = [env[out] if isinstance(out, Node) else out for out in program.outputs()]
        else:
            budget = Budget(_LOOP_LIMIT, is_generated=False)
            evaluator = Evaluator(program.module, Semantics((self._kernel,)), {}, budget)
            with torch.no_grad():
                results = pytree.tree_leaves(evaluator(*map(env.__getitem__, placeholders)))
        pairs = list(zip(program.write_backs(), results, strict=True))
        visible = [item for name, item in pairs if name not in self._state]
        self._state |= {name: item for name, item in pairs if name in self._state}
        return visible

    def _kernel(self, node: Node, args: Any, kwargs: Any) -> Any:
        if op_name(node) != DELEGATE:
            return NotImplemented
        inputs = list(map(stored_as, args[1:], map(value, node.args[1:])))  # type: ignore[arg-type]
        return list(self._simulated[node].run(args[0], inputs))

    def _split(self, name: str) -> list[_Segment]:
        """Each simulated delegate, and each stretch between them as a program for the runtime."""
        stateless = _with_state_as_inputs(self._program)
        twins = dict(zip(self._program.graph.nodes, stateless.graph.nodes, strict=True))
        taken = {user for call in self._simulated for user in call.users}
        nodes = [
            node
            for node in self._program.graph.nodes
            if node in self._simulated
            or (node.op == "call_function" and is_tensor(node) and node not in taken)
        ]
        segments: list[_Segment] = []
        for is_simulated, group in itertools.groupby(nodes, self._simulated.__contains__):
            if is_simulated:
                segments += map(self._simulated_segment, group)
            else:
                segments.append(_runtime_segment(stateless, list(group), twins, name))
        return segments

    def _simulated_segment(self, call: Node) -> _Segment:
        def segment(env: Mapping[Node, Any]) -> dict[Node, Any]:
            operands = torch.fx.map_arg(call.args[1:], env.__getitem__)
            results = self._kernel(call, (delegate_of(call), *operands), {})
            return {user: results[user.args[1]] for user in call.users}

        return segment


def can_be_split(program: Program, simulated: Simulated) -> bool:
    """Only tensors can cross between the parts, and a branch cannot be cut open."""
    crossing = [*program.outputs(), *(item for call in simulated for item in call.args[1:])]
    has_only_tensors = all(is_tensor(item) for item in crossing if isinstance(item, Node))
    return has_only_tensors and not any(map(program.in_branch, simulated))


def _runtime_segment(
    stateless: Program, nodes: list[Node], twins: Mapping[Node, Node], name: str
) -> _Segment:
    originals = {twin: node for node, twin in twins.items()}
    part = extract_subgraph(stateless, {twins[node] for node in nodes})
    run = on_runtime(plain_method(part.program, name), CAN_FORK)

    def segment(env: Mapping[Node, Any]) -> dict[Node, Any]:
        results = run([env[originals[node]] for node in part.inputs])
        return dict(zip(map(originals.__getitem__, part.outputs), results, strict=True))

    return segment


def _with_state_as_inputs(program: Program) -> Program:
    """One part may read a buffer that another writes, so neither can own it."""
    twin = forks.fork(program)
    signature = twin.source.graph_signature
    signature.input_specs = [
        replace(spec, kind=InputKind.USER_INPUT, target=None)
        if spec.target in program.mutated
        else spec
        for spec in signature.input_specs
    ]
    signature.output_specs = [
        replace(spec, kind=OutputKind.USER_OUTPUT, target=None) for spec in signature.output_specs
    ]
    return twin
