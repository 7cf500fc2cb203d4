"""Run several calls of a program side by side, one node at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.verification.evaluator import Budget, Evaluator, Semantics

_LOOP_LIMIT = 2**62  # These are the user's own inputs.


class Abreast:
    """For a captured module without state. ``stored`` has tensors to use in place of its own."""

    def __init__(
        self,
        program: Program,
        batches: Sequence[Sequence[Any]],
        semantics: Semantics | None = None,
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        self._calls: list[Evaluator] = []
        for batch in batches:
            budget = Budget(_LOOP_LIMIT, is_generated=False)
            call = Evaluator(program.module, semantics or Semantics(), stored or {}, budget)
            call.args_iter = iter(pytree.tree_map_only(torch.Tensor, torch.clone, list(batch)))
            self._calls.append(call)
        self._program = program
        self._latest: Any = None

    @torch.no_grad()
    def step(self, node: Node) -> list[Any]:
        """Each call's value of the next node. Later nodes see what is written to these."""
        first = self._calls[0]
        for call in self._calls:
            for spent in first.user_to_last_uses.get(self._latest, ()):
                del call.env[spent]
        is_shared = self._program.is_constant(node)  # A weight is rounded once.
        for call in self._calls:
            call.env[node] = (
                first.env[node] if is_shared and call is not first else call.run_node(node)
            )
        self._latest = node
        return [call.env[node] for call in self._calls]
