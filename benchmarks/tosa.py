"""Run a program that was lowered for Ethos-U, with its delegates on the TOSA reference model."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import tosa_reference_model
from executorch.backends.arm.ethosu import backend
from executorch.exir import EdgeProgramManager
from torch.fx import Interpreter, Node

from et_passkit.engine import op_name, operand, value


@contextlib.contextmanager
def recording() -> Iterator[dict[bytes, bytes]]:
    """Collects the TOSA graph behind each command stream that Vela makes meanwhile."""
    graphs: dict[bytes, bytes] = {}
    vela_compile = backend.vela_compile

    def record(graph: bytes, *args: Any, **options: Any) -> Any:
        compiled = vela_compile(graph, *args, **options)
        graphs[getattr(compiled, "processed_bytes", compiled)] = graph
        return compiled

    with mock.patch.object(backend, "vela_compile", record):
        yield graphs


def run(
    edge: EdgeProgramManager, graphs: dict[bytes, bytes], calls: Sequence[Sequence[torch.Tensor]]
) -> torch.Tensor:
    """The program's first output for each call, concatenated."""
    reference = _Reference(edge.exported_program().module(check_guards=False), graphs)
    with torch.no_grad():
        outputs = [reference.run(*inputs) for inputs in calls]
    return torch.cat([out if isinstance(out, torch.Tensor) else out[0] for out in outputs])


def sqnr(expected: torch.Tensor, actual: torch.Tensor) -> float:
    """Signal to quantization noise, in dB."""
    return float(10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()))


class _Reference(Interpreter):
    def __init__(self, module: Any, graphs: dict[bytes, bytes]) -> None:
        super().__init__(module)
        self._graphs = graphs

    def run_node(self, node: Node) -> Any:
        if op_name(node) != "executorch_call_delegate":
            return super().run_node(node)
        (delegate, *operands), _ = self.fetch_args_kwargs_from_env(node)
        stored = [
            np.ascontiguousarray(tensor.permute(value(operand(node, k)).dim_order()).numpy())
            for k, tensor in enumerate(operands, 1)
        ]
        outputs, status = tosa_reference_model.run(self._graphs[delegate.processed_bytes], stored)
        if status != tosa_reference_model.GraphStatus.TOSA_VALID:
            raise RuntimeError(f"The TOSA reference model rejects {node.name}: {status}")
        return [
            torch.from_numpy(output).permute(np.argsort(like.dim_order()).tolist())
            for output, like in zip(outputs, value(node), strict=True)
        ]
