"""Run a pass that was not written for this engine, where it can harm nothing."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from et_passkit.engine import internals
from et_passkit.engine.comparison import same_tensor
from et_passkit.engine.program import Program, is_real
from et_passkit.errors import PasskitError


def run_foreign(graph_pass: Any, private: Program) -> tuple[Program, bool | None]:
    """Run anything that ``transform`` accepts on a forked program.

    Returns the result, and what the pass said about having modified it.
    """
    originals = _protect(private)
    private._generate_code()
    claims: list[bool] = []
    result = private.source
    for part in _flatten(graph_pass):
        if isinstance(part, ExportedProgramPassBase):
            result = _run_program_pass(part, result, claims)
        elif private.exported:
            module = _run_module_pass(part, result.graph_module, claims)
            result = internals.with_module(result, module)
        else:
            result = _run_module_pass(part, result, claims)
    program = Program(result, private.scope)
    _share_again(program, originals)
    return program, any(claims) if claims else None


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


def _protect(program: Program) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """Swap in copy-on-write weights and own annotations. Returns (copy, original) by copy id."""
    copies: dict[int, torch.Tensor] = {}
    originals = {}
    for held, key in _tensor_slots(program):
        original = held[key]
        if id(original) not in copies:
            copies[id(original)] = internals.copy_on_write(original)
        held[key] = copies[id(original)]
        originals[id(held[key])] = held[key], original
    for node in program.nodes():
        for key, annotation in node.meta.items():
            node.meta[key] = _own_containers(annotation)
    return originals


def _own_containers(annotation: Any) -> Any:
    if type(annotation) is dict:
        return {key: _own_containers(item) for key, item in annotation.items()}
    if type(annotation) is list:
        return [_own_containers(item) for item in annotation]
    return copy.copy(annotation) if type(annotation) is set else annotation


def _share_again(program: Program, originals: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> None:
    for held, key in _tensor_slots(program):
        copied, original = originals.get(id(held[key]), (None, None))
        if copied is not None and original is not None and same_tensor(copied, original):
            held[key] = original
