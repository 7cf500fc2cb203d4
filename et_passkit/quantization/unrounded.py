"""Run a quantized graph with some or all of its rounding switched off."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch.fx import Node

from et_passkit.engine.program import Program
from et_passkit.quantization.layers import is_dequantize, is_quantize
from et_passkit.verification.evaluator import Hook, Semantics
from et_passkit.verification.interpreter import Eager


def rounding_only_at(program: Program, active: Collection[Node]) -> Semantics:
    """Every quantize but the ``active`` ones, and its dequantizes, let the floats through."""
    idle = {node for node in program.nodes() if is_quantize(node) and node not in active}
    readers = {user for node in idle for user in node.users if is_dequantize(user)}
    written = set(filter(program.is_written, readers))

    def kernel(node: Node, args: Any, kwargs: Any) -> Any:
        if node not in idle and node not in readers:
            return NotImplemented
        return args[0].clone() if node in written else args[0]

    return Semantics((kernel,), skips_observers=True)


def unrounded(program: Program, floats: Mapping[str, Any] | None = None, *hooks: Hook) -> Eager:
    """The float model that a graph stands for. ``floats`` has the weights that were rounded."""
    return Eager(program, replace(rounding_only_at(program, ()), hooks=hooks), floats)
