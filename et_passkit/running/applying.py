"""Run one pass on one program, unverified."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from et_passkit.contracts.spec import Scope, resolve
from et_passkit.contracts.step import Step
from et_passkit.engine import forks, internals, values
from et_passkit.engine.annotations import annotations_of
from et_passkit.engine.comparison import same_program
from et_passkit.engine.editor import Permissions
from et_passkit.engine.foreign import Sandbox
from et_passkit.engine.ops import operator_named
from et_passkit.engine.program import Program
from et_passkit.engine.refusals import ProtectedNodeError
from et_passkit.engine.rewrite import Draft, GraphPass, Rewrite, anchors_of
from et_passkit.reporting.records import Remark


@dataclass(frozen=True)
class Applied:
    """What a pass made. ``program`` is the very one that it was given if nothing changed.

    Attributes:
        modified: What a foreign pass said about changing it, if it said anything.
        anchors: The nodes at which a `Rewrite` fired, by name.
    """

    program: Program
    rewrites: int = 0
    remarks: tuple[Remark, ...] = ()
    modified: bool | None = None
    anchors: tuple[str, ...] = ()


def context_of(step: Step) -> AbstractContextManager[Any]:
    return resolve(step.spec.context)() if step.spec.context else nullcontext()


def apply(
    step: Step,
    program: Program,
    others: Iterable[Step] = (),
    refused: Mapping[str, str] | None = None,
) -> Applied:
    """``others`` are the target's passes, whose protected annotations a rewrite must respect.

    ``refused`` gives the reason for each anchor at which it may not start.
    """
    emits = [operator_named(name) for name in step.spec.emits]
    with context_of(step), values.symbols_protected(program):
        sandbox = Sandbox(program) if step.takes_program else None
        graph_pass = step.build(sandbox and sandbox.program.exported)
        if isinstance(graph_pass, Rewrite):
            protected_key = _protection(step, others, program.scope)
            permissions = Permissions(emits, protected_key)
            draft = _rewrite(graph_pass, step, program, permissions, dict(refused or {}))
        elif isinstance(graph_pass, GraphPass):
            graph_pass.run(draft := Draft(program, Permissions(emits)))
        else:
            draft = Draft(program)
            draft.program, modified = (sandbox or Sandbox(program)).run(graph_pass)
    result = draft.program
    if isinstance(graph_pass, GraphPass):
        modified = None
        if result is not program:
            forks.finish(result, program)
    if result is not program and not draft.rewrites and same_program(program, result):
        result = program
    if result is not program and result.exported and emits:
        internals.admit_operators(result.exported, emits)
    return Applied(result, draft.rewrites, tuple(draft.remarks), modified, anchors_of(draft))


def _rewrite(
    rewrite: Rewrite[Any],
    step: Step,
    program: Program,
    permissions: Permissions,
    refused: dict[str, str],
) -> Draft:
    """Only an edit shows which nodes a match disturbs, so a forbidden one starts the pass over."""
    while True:
        try:
            rewrite.run(draft := Draft(program, permissions, refused))
            return draft
        except ProtectedNodeError as error:
            if error.anchor is None or error.anchor in refused:
                raise
            refused[error.anchor] = str(error)
            rewrite = step.build(program.exported)


def _protection(step: Step, others: Iterable[Step], scope: Scope) -> Callable[[Node], str | None]:
    foreign = [other for other in others if other.spec.namespace != step.spec.namespace]
    keys = {key for other in foreign for key in other.spec.protects}
    # A pass that gives its annotations a meaning, and does not name them, could mean any of them.
    unnamed = (o for o in foreign if o.stage == "post_quant" and o.spec.meaning)
    if scope == "delegate" and any(not other.spec.protects for other in unnamed):
        return lambda node: next(iter(annotations_of(node)), None)
    return lambda node: min(keys & node.meta.keys(), default=None)
