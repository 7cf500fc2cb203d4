"""``qualcomm.recompose_gelu``"""

from __future__ import annotations

import math
from dataclasses import dataclass

import sympy
from torch.fx import Node
from torch.nn import functional

from et_passkit.engine import Editor, Program, Refusal, Rewrite, is_tensor, nodes_between, operand
from et_passkit_qualcomm.passes import formulas
from et_passkit_qualcomm.passes.formulas import Formulas

X, ERF = sympy.symbols("x erf", real=True)


@dataclass(frozen=True)
class Gelu:
    x: Node
    result: Node


class RecomposeGelu(Rewrite[Gelu]):
    """HTP has no erf, so a hand-written GELU splits the delegate. It has ``gelu``.

        x * 0.5 * (1 + erf(x / sqrt(2)))  ->  gelu(x)

    Any arithmetic that multiplies out to the same terms matches.
    """

    anchors = ("erf",)
    verb = "recomposed"

    def match(self, node: Node, program: Program) -> Gelu:
        x = _unscaled(operand(node), program)
        for result, formula in Formulas(program, {x: X, node: ERF}).downstream(node):
            if formula.diff(ERF).has(ERF):
                break  # Not linear, and perhaps costly to multiply out.
            terms = sympy.expand(formula).as_coefficients_dict()
            halves = all(math.isclose(factor, 0.5, rel_tol=1e-6) for factor in terms.values())
            if terms.keys() == {X, X * ERF} and halves:
                return Gelu(x, result)
        raise Refusal("what follows is not x / 2 * (1 + erf)")

    def check(self, found: Gelu, program: Program) -> None:
        formulas.require_replaceable(found.x, found.result, program)

    def replace(self, found: Gelu, edit: Editor) -> None:
        edit = edit.before(found.result)
        arithmetic = nodes_between(found.x, found.result, edit.program)
        edit.substitute(found.result, edit.emit(functional.gelu, found.x), arithmetic)


def _unscaled(argument: Node, program: Program) -> Node:
    """The ``x`` of which an argument is ``x / sqrt(2)``."""
    x = argument
    while variables := [
        n for n in x.all_input_nodes if is_tensor(n) and not program.is_constant(n)
    ]:
        x = variables[0]
        formula = Formulas(program, {x: X}).of(argument)
        if formula is None or not (formula / X).is_Rational:
            break
        # As close as 0.7071 is, the result stays within float32's rounding.
        if math.isclose(formula / X, math.sqrt(0.5), rel_tol=1e-5):
            return x
    raise Refusal("its argument is not x / sqrt(2)")
