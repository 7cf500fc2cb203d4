"""The buffers that a model changes: their first values, and those that methods share."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace

import torch
from executorch.exir import ExecutorchBackendConfig
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import Draft, Program, forks
from et_passkit.engine.internals import share_memory
from et_passkit.lowering.unit import Method, Unit

_INITIALISED = "et_init_buffer"  # Without it, a buffer starts as whatever lay in the arena.
_AS_PORTS = "Return the value from one method, and give it to the other as an input."


def with_state_in_buffers(exported: ExportedProgram) -> ExportedProgram:
    """transformers' caches reach their buffers through plain attributes too. Export makes those
    constants beside the buffers, and cannot write to a tensor that it has twice.
    """

    def twins(program: Program) -> dict[Node, Node]:
        specs = {node: program.input_spec(node) for node in forks.weight_nodes(program)}
        buffers = [node for node, spec in specs.items() if spec and spec.kind == InputKind.BUFFER]
        return {
            node: buffer
            for node in _state(program)
            for buffer in buffers * (node not in buffers)
            if _is_same(program.stored(buffer), program.stored(node))
        }

    if not twins(original := Program(exported)):
        return exported
    program = forks.fork(original)
    for constant, buffer in twins(program).items():
        constant.replace_all_uses_with(buffer)
    forks.finish(program := Program(program.source), original)
    forks.generate_code(program)
    return program.source


def with_shared_state(unit: Unit) -> Unit:
    """A method that only reads such a buffer now writes it too, or it would become a constant."""
    programs = {name: Program(method.model) for name, method in unit.methods.items()}
    written = [
        (name, program, node)
        for name, program in programs.items()
        for node in _state(program) * (len(programs) > 1)
    ]
    shared: dict[str, dict[str, str]] = {name: {} for name in programs}
    for writer, owner, state in written:
        for name, program in programs.items():
            for node in (node for node in forks.weight_nodes(program) if node.users):
                if name != writer and _is_same(program.stored(node), owner.stored(state)):
                    own = str(owner.state_name(state))
                    common = shared[writer].setdefault(own, f"{writer}.{own}")
                    shared[name].setdefault(str(program.state_name(node)), common)
    return unit.each(_sharing, shared)


def require_still_shared(method: Method, lowered: ExportedProgram) -> None:
    if lost := method.shared.keys() - Program(lowered).mutated:
        raise PasskitError(
            f"The backend keeps the buffer {min(lost)} inside a delegate, where no other method "
            f"can see it. {_AS_PORTS}"
        )


def arranged(
    programs: Mapping[str, ExportedProgram],
    shared: Mapping[str, Mapping[str, str]],
    config: ExecutorchBackendConfig,
) -> ExecutorchBackendConfig:
    """The config with which each buffer starts right and lies right. This edits the programs."""
    is_shared = len(programs) > 1 and any(shared.values())
    for name, exported in programs.items():
        program, own = Program(exported), shared.get(name, {}) if is_shared else {}
        # Loading a method sets its buffers, which must not wipe what another has written.
        for node in _state(program):
            if own.get(str(program.state_name(node)), f"{name}.").startswith(f"{name}."):
                node.meta[_INITIALISED] = True
        if is_shared:
            _rename_buffers(exported, name, own)
    if not is_shared:
        return config
    if not isinstance(planner := copy.copy(config.memory_planning_pass), MemoryPlanningPass):
        raise PasskitError("The methods share a buffer. Give one MemoryPlanningPass for them all.")
    planner.share_mutable_buffers, planner.state = True, MemoryPlanningPass().state
    return replace(config, memory_planning_pass=planner, emit_mutable_buffer_names=True)


def _state(program: Program) -> list[Node]:
    return [n for n in forks.weight_nodes(program) if program.state_name(n) in program.mutated]


def _is_same(first: object, second: torch.Tensor) -> bool:
    if not (isinstance(first, torch.Tensor) and first.numel() and share_memory(first, second)):
        return False
    return first.shape == second.shape


def _sharing(method: Method, shared: Mapping[str, str]) -> Method:
    draft = Draft(Program(method.model))
    if only_read := shared.keys() - draft.program.mutated:
        draft.open()
        program = draft.program
        for node in (n for n in forks.weight_nodes(program) if program.state_name(n) in only_read):
            draft.editor(program.graph.output_node()).call(torch.ops.aten.copy_.default, node, node)
        forks.generate_code(program)
    model = draft.program.source
    return replace(method, model=model, rewritten=model, program=model, shared=shared)


def _rename_buffers(program: ExportedProgram, method: str, shared: Mapping[str, str]) -> None:
    """ExecuTorch takes buffers of one name for one buffer, whichever model they came from."""
    signature = program.graph_signature
    specs = [spec for spec in signature.input_specs if spec.kind == InputKind.BUFFER]
    names = {spec.target: shared.get(spec.target, f"{method}.{spec.target}") for spec in specs}
    specs += [spec for spec in signature.output_specs if spec.kind == OutputKind.BUFFER_MUTATION]
    for spec in specs:
        spec.target = names[spec.target]
    for tensors in (program.state_dict, program.constants):
        tensors.update({names[old]: tensors.pop(old) for old in names.keys() & tensors.keys()})
