"""Find the fewest operators of a program that a backend still gets wrong."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.accuracy.execution import Function
from et_passkit.accuracy.isolation import ToolError, isolated
from et_passkit.engine.ops import is_tensor, operand, users, written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.quantization.layers import is_dequantize, is_qdq, is_quantize
from et_passkit.reporting.accuracy import BackendFault
from et_passkit.reporting.progress import Progress
from et_passkit.running.shrinking import minimized
from et_passkit.running.subgraph import extract_subgraph
from et_passkit.verification.evaluator import Semantics
from et_passkit.verification.interpreter import Eager, node_values
from et_passkit.verification.outputs import worst_db
from et_passkit.verification.samples import EXAMPLE, Sample

Backend = Callable[[ExportedProgram], Function]
"""Gives what the suspected stage makes of a program."""

# A part shows the fault if it is this close to the whole's figure, or below the floor. A right
# int8 operator is above 30 dB against its fake-quantized form, and errors grow as they travel.
_NEAR_DB, _FLOOR_DB = 6.0, 20.0
# Halving takes two or three lowerings for each factor of two, so this is enough for 1,000 nodes.
_MOST_LOWERINGS = 30
_LOWERING_SECONDS = 1800.0


@dataclass(frozen=True)
class Finding:
    """``program`` shows the fault on its example inputs, by staying below ``limit_db``."""

    fault: BackendFault
    program: ExportedProgram
    limit_db: float


def gap_db(program: ExportedProgram, inputs: Sequence[Any], backend: Backend) -> float:
    """The SQNR of the backend's result against PyTorch's. Raises `ToolError`."""
    return isolated(
        lambda: worst_db([Eager(Program(program))(inputs)], [backend(program)(inputs)]),
        _LOWERING_SECONDS,
    )


def bisect(
    whole: ExportedProgram,
    inputs: Sequence[Any],
    whole_db: float,
    backend: Backend,
    progress: Progress,
) -> Finding | None:
    """``whole_db`` is the whole program's `gap_db`. None if no part could be made to show it."""
    program, limit = Program(whole), max(whole_db + _NEAR_DB, _FLOOR_DB)
    values = dict(zip(program.user_inputs(), inputs, strict=True))
    values |= node_values(program, Semantics(), Sample(EXAMPLE, tuple(inputs), {}))
    findings: list[Finding] = []
    tried: set[frozenset[Node]] = set()

    def fails(operators: list[Node]) -> bool:
        if frozenset(operators) in tried:
            return False
        progress(f"Bisecting: {len(operators)} operators", len(tried), _MOST_LOWERINGS + 1)
        tried.add(frozenset(operators))
        try:
            part = _part(program, operators, values)
            found = gap_db(part, part.example_inputs[0], backend)
        except (ToolError, _NoProgram):
            return False
        if found < limit:
            location = next(filter(None, map(locate, reversed(operators))), None)
            fault = BackendFault(tuple(map(written_as, operators)), location, found)
            findings.append(Finding(fault, part, limit))
        return found < limit

    operators = [node for node in program.graph.nodes if _is_operator(node, program)]
    minimized(operators, lambda rest: len(tried) < _MOST_LOWERINGS and fails(rest))
    if not findings and operators:
        fails(operators)
    return findings[-1] if findings else None


class _NoProgram(Exception):
    """Not every set of nodes is a valid program."""


def _is_operator(node: Node, program: Program) -> bool:
    is_glue = is_qdq(node) or program.is_constant(node)
    return node.op == "call_function" and is_tensor(node) and not is_glue


def _part(program: Program, operators: list[Node], values: Mapping[Node, Any]) -> ExportedProgram:
    """The operators, with their constants and the q/dq of their operands and results."""
    chosen, pending = set(operators), list(operators)
    while pending:
        node = pending.pop()
        for source in node.all_input_nodes:
            if source.op != "call_function" or source in chosen:
                continue
            if program.is_constant(source) or not (
                is_quantize(node) or _is_operator(source, program)
            ):
                pending.append(source)
                chosen.add(source)
    outputs = [out for node in operators for out in _results(node, chosen)]
    chosen |= {*outputs, *(operand(out) for out in outputs if is_dequantize(out))}
    try:
        part = extract_subgraph(program, set(filter(is_tensor, chosen)), values, outputs)
        # A permuted view would become an input in a dim order that the whole model never had.
        inputs = tuple(
            values[node].clone() if node.op == "placeholder" else values[node].contiguous().clone()
            for node in part.inputs
        )
        return torch.export.export(part.program.module(check_guards=False), inputs)
    except Exception as error:
        raise _NoProgram from error


def _results(node: Node, chosen: Collection[Node]) -> list[Node]:
    """What stands for an operator's result, if nothing in the part reads it."""
    quantizes = [user for user in users(node) if is_quantize(user)]
    readers = [user for quantize in quantizes for user in users(quantize) if is_dequantize(user)]
    if any(user in chosen for user in [*users(node), *readers]):
        return []
    return readers[:1] or [node]
