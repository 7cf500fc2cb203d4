"""Show the auditor the passes of ExecuTorch's XNNPACK backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from et_passkit import Auditor
from et_passkit.builtin.xnnpack import patches

_ACTIVATION = patches.ACTIVATION_KEY.load()


def show_passes(auditor: Auditor) -> None:
    def before_quantization(run: Callable[..., GraphModule], module: GraphModule) -> GraphModule:
        start, _, end = auditor.interleave([run], "pre_quant")
        start(module)
        return end(run(module)).graph_module

    def in_delegate(run: Callable[..., Any], program: ExportedProgram, graph_pass: Any) -> Any:
        """The manager builds each pass from the result of the last, and runs it alone."""
        start, _, end = auditor.interleave(
            [graph_pass],
            "post_quant",
            "delegate",
            takes_programs=True,
            can_roll_back=False,
            kernel=_clamped,
        )
        start.call(program)
        return end.call(run(program, graph_pass)).exported_program

    auditor.wrap(patches.CONVERT_SCALARS, before_quantization)
    auditor.wrap(patches.RUN_ONE_PASS, in_delegate)


def _clamped(node: Node, args: Any, kwargs: Any) -> Any:
    limits = node.meta.get(_ACTIVATION)
    if limits is None:
        return NotImplemented
    call: Any = node.target
    return torch.clamp(call(*args, **kwargs), float(limits.output_min), float(limits.output_max))
