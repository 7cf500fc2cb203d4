"""How much of an error in each channel of a value reaches the model's outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Program
from et_passkit.engine.internals import pytree
from et_passkit.quantization.pt2e import tensors_of
from et_passkit.verification.evaluator import Budget, Evaluator, Semantics

_LOOP_LIMIT = 2**62  # These are the user's own inputs.
# Where an image is flat, neighbours round alike, and no pool averages that out.
_SHARE_ALIKE = 0.02


def sensitivities(
    program: Program, axes: Mapping[Node, int], batches: Sequence[Sequence[Any]]
) -> dict[Node, Tensor]:
    """For each index along a node's axis: the noise that errors of power 1 there would cause.

    It is a share of the outputs' power, and comes from the gradient of a random sum of them.
    """
    found = dict.fromkeys(axes, torch.zeros(()))
    signs = torch.Generator().manual_seed(0)

    def gather(node: Node, gradient: Tensor) -> None:
        rows = gradient.movedim(axes[node], 0)[..., None].flatten(1)
        power = rows.square().sum(1) + _SHARE_ALIKE * rows.sum(1).square()
        found[node] = found[node] + power.nan_to_num(0, 0, 0) / len(batches)

    def watch(node: Node, operands: Any, result: Any) -> Any:
        if node in axes:
            (result := result + zero).register_hook(partial(gather, node))
        return result

    def probe(output: Tensor) -> Tensor:
        kept = output.where(output.isfinite(), 0)
        return (kept * torch.randn(kept.shape, generator=signs)).sum() / kept.detach().norm()

    with torch.inference_mode(False), torch.enable_grad():
        zero = torch.zeros((), requires_grad=True)
        for batch in batches:
            state = {name: _private(x, program, name) for name, x in tensors_of(program).items()}
            budget = Budget(_LOOP_LIMIT, is_generated=False)
            run = Evaluator(program.module, Semantics(hooks=(watch,)), state, budget)
            results = pytree.tree_leaves(run(*pytree.tree_map_only(Tensor, torch.clone, batch)))
            if reached := [y for y in results if isinstance(y, Tensor) and y.requires_grad]:
                torch.autograd.grad(sum(map(probe, reached), zero), zero)
    return found


def _private(tensor: Tensor, program: Program, name: str) -> Tensor:
    is_copied = name in program.mutated or tensor.is_inference()
    return tensor.detach().clone() if is_copied else tensor.detach()
