"""Run a delegate on the TOSA reference model, from the very graph that its compiler was given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from executorch.exir.lowered_backend_module import LoweredBackendModule

from et_passkit import Context, DelegateSimulator, PasskitError
from et_passkit.engine import Program, inverse_permutation, value
from et_passkit_arm import patches
from et_passkit_arm.planning import vgf


class ReferenceModel(DelegateSimulator):
    description = "the TOSA reference model"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._graphs: dict[bytes, bytes] = {}  # By the binary that was made of each.

    def listening(self) -> AbstractContextManager[None]:
        is_vgf = self.context.chip == vgf.CHIP

        def keep_graph(compile_: Callable[..., Any], graph: bytes, *args: Any) -> Any:
            compiled = compile_(graph, *args)
            self._graphs[compiled if is_vgf else compiled.processed_bytes] = graph
            return compiled

        return (patches.CONVERT if is_vgf else patches.COMPILE).wrapped(keep_graph)

    def cannot_run(self, delegate: LoweredBackendModule) -> str | None:
        if delegate.backend_id != "TOSABackend" and delegate.processed_bytes not in self._graphs:
            return f"there is no TOSA graph of this {delegate.backend_id} delegate"
        if Program(delegate.original_module).mutated:
            return "a delegate keeps state, which the TOSA reference model forgets after each call"
        try:
            import tosa_reference_model  # noqa: F401
        except ImportError:
            return "the TOSA reference model is not installed; it comes with executorch[ethos-u]"
        return None

    def run(
        self, delegate: LoweredBackendModule, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """The graph takes and gives the bytes as they lie in memory, whatever the dim order."""
        import tosa_reference_model

        program, stream = Program(delegate.original_module), delegate.processed_bytes
        stored = [
            np.array(tensor.permute(value(node).dim_order()).numpy(), order="C")
            for tensor, node in zip(inputs, program.user_inputs(), strict=True)
        ]
        outputs, status = tosa_reference_model.run(self._graphs.get(stream, stream), stored)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise PasskitError(f"it judges the delegate's graph on these inputs as {status.name}")
        return list(map(_like, outputs, map(value, program.outputs())))


def _like(stored: np.ndarray, fake: torch.Tensor) -> torch.Tensor:
    order = fake.dim_order()
    tensor = torch.from_numpy(stored).reshape([fake.shape[axis] for axis in order])
    return tensor.permute(inverse_permutation(order)).to(fake.dtype)
