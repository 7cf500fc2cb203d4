"""Run a pass that was not written for this engine, where it can harm nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.pass_base import PassResult

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import forks, internals, values
from et_passkit.engine.annotations import own_annotations
from et_passkit.engine.comparison import same_tensor
from et_passkit.engine.program import Program, is_real


class Sandbox:
    """A fork with copy-on-write weights and annotations of its own."""

    def __init__(self, original: Program) -> None:
        self.program = forks.fork(original)
        self._originals = _copy_weights(self.program)
        for module in self.program.modules():
            own_annotations(module.graph)
        forks.generate_code(self.program)

    def run(self, graph_pass: Any) -> tuple[Program, bool | None]:
        """Run anything that ``transform`` accepts. Gives the result, and its ``modified``."""
        claims: list[bool] = []
        result = self.program.source
        attributes = {node.target for node in self.program.graph.find_nodes(op="get_attr")}
        for part in _flatten(graph_pass):
            if isinstance(part, ExportedProgramPassBase):
                result = _run_program_pass(part, result, claims)
            elif self.program.exported:
                module = _run_module_pass(part, result.graph_module, claims)
                result = internals.with_module(result, module)
            else:
                result = _run_module_pass(part, result, claims)
        program = Program(result, self.program.scope)
        _share_again(program, self._originals)
        if program.exported and not attributes.issuperset(_tensor_attributes(program).values()):
            _lift_attributes(program)
        return program, any(claims) if claims else None


def _tensor_attributes(program: Program) -> dict[Node, str]:
    nodes = program.graph.find_nodes(op="get_attr")
    return {node: str(node.target) for node in nodes if is_real(program.stored(node))}


def _lift_attributes(program: Program) -> None:
    """An exported program takes its tensors as inputs; ExecuTorch lifts them after such a pass."""
    before, lifted = forks.fork(program), dict[str, Node]()
    for node, name in _tensor_attributes(program).items():
        if name not in lifted:
            tensor = program.stored(node)
            lifted[name] = forks.add_weight(program, tensor, re.sub(r"\W", "_", name).strip("_"))
            fake = values.fake_like(tensor, values.fake_mode(program))
            lifted[name].meta |= node.meta | {"val": fake}
        node.replace_all_uses_with(lifted[name])
    forks.finish(program, before)


def _flatten(graph_pass: Any) -> Iterator[Any]:
    if isinstance(graph_pass, list | tuple):
        for part in graph_pass:
            yield from _flatten(part)
    elif internals.is_program_pass_manager(graph_pass):
        yield from _flatten(graph_pass.passes * graph_pass.steps)
    elif callable(graph_pass):
        yield graph_pass
    else:
        raise PasskitError(
            f"its factory gave {graph_pass!r}, which is no Rewrite, ExportPass or callable"
        )


def _run_program_pass(graph_pass: Any, source: Any, claims: list[bool]) -> Any:
    if isinstance(source, GraphModule):
        raise PasskitError(
            "it needs an ExportedProgram; give pre_quant the program, not its module"
        )
    result = graph_pass(source)
    claims.append(result.modified)
    return result.exported_program


def _run_module_pass(graph_pass: Any, module: GraphModule, claims: list[bool]) -> GraphModule:
    result = graph_pass(module)
    if isinstance(result, PassResult):
        claims.append(result.modified)
        result = result.graph_module
    if result is not None and not isinstance(result, GraphModule):
        raise PasskitError(f"it returned {result!r} instead of a PassResult")
    return module if result is None else result


def _tensor_slots(program: Program) -> Iterator[tuple[dict[str, Any], str]]:
    holders = [
        held for module in program.module.modules() for held in internals.own_tensors(module)
    ]
    if program.exported:
        holders += [program.exported.state_dict, program.exported.constants]
    return ((held, key) for held in holders for key in list(held) if is_real(held[key]))


def _copy_weights(program: Program) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """Swap in copy-on-write weights. Gives (copy, original) by the copy's id."""
    copies: dict[int, torch.Tensor] = {}
    originals = {}
    for held, key in _tensor_slots(program):
        original = held[key]
        if id(original) not in copies:
            copies[id(original)] = internals.copy_on_write(original)
        held[key] = copies[id(original)]
        originals[id(held[key])] = held[key], original
    return originals


def _share_again(program: Program, originals: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> None:
    for held, key in _tensor_slots(program):
        copied, original = originals.get(id(held[key]), (None, None))
        if copied is not None and original is not None and same_tensor(copied, original):
            held[key] = original
