"""Verify a pass on a backend's graph of integer codes.

Later layers saturate, and a classifier's few outputs then hide a wrong value. So this also compares
what each unchanged node reads from the nodes that the pass made.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from et_passkit.engine.ops import is_tensor, value
from et_passkit.engine.provenance import locate
from et_passkit.reporting.records import Verdict
from et_passkit.verification.change import Border, Change
from et_passkit.verification.comparison import Mismatch
from et_passkit.verification.evaluator import CannotRun, Semantics, Tap
from et_passkit.verification.interpreter import Eager
from et_passkit.verification.lockstep import compare_in_lockstep
from et_passkit.verification.samples import CODES, synthesize
from et_passkit.verification.structure import structural_fault
from et_passkit.verification.verifier import Verifier


def check_on_codes(
    change: Change, verifier: Verifier, semantics: Semantics, example: Sequence[Any]
) -> Verdict:
    """The verdict, unless it raises `Mismatch`. An approximation may move codes by one step."""
    before, after = change.difference.before, change.difference.after
    fakes = [value(node) for node in before.user_inputs()]
    has_codes = any(value(node).dtype in CODES for node in filter(is_tensor, before.nodes()))
    if change.spec.approximates is None or not has_codes:
        verdict = verifier.check(change)
    elif fault := structural_fault(before, after):
        raise Mismatch(f"the program is malformed: {fault}")
    else:
        generator = torch.Generator().manual_seed(1)
        other = [synthesize(fake, generator) for fake in fakes]
        verdict = compare_in_lockstep(before, after, semantics, [example, other])
    if verdict.status == "verified" and (border := _first_stray(change, semantics, example)):
        where = " at ".join(map(str, filter(None, (border.new.name, locate(border.new)))))
        return Verdict("unchecked", f"the outputs agree, but may hide that {where} differs")
    return verdict


def _first_stray(change: Change, semantics: Semantics, example: Sequence[Any]) -> Border | None:
    borders = [border for border in change.borders if value(border.old).dtype in CODES]
    allowed = 0 if change.spec.approximates is None else 1
    known: dict[Border, torch.Tensor] = {}
    strays: list[Border] = []

    def recorder(border: Border) -> Tap:
        return lambda old: known.setdefault(border, old)

    def checker(border: Border) -> Tap:
        def check(new: torch.Tensor) -> torch.Tensor:
            old = known[border]
            if ((old.int() - new.int()).abs() <= allowed).all():
                return old
            if not torch.equal(*(x.flatten().int().sort().values for x in (old, new))):
                strays.append(border)  # The same codes in another order are a change of layout.
            return new

        return check

    old_taps: dict[Any, dict[Any, Tap]] = {}
    new_taps: dict[Any, dict[Any, Tap]] = {}
    for border in borders:
        old_taps.setdefault(border.old_user, {})[border.old] = recorder(border)
        new_taps.setdefault(border.new_user, {})[border.new] = checker(border)
    sides = (change.difference.before, old_taps), (change.difference.after, new_taps)
    try:
        for program, taps in sides if borders else ():
            Eager(program, Semantics(semantics.kernels, semantics.hooks, taps))(example)
    except CannotRun:
        return None  # The verdict stands on the inputs that did run.
    return next(iter(strays), None)
