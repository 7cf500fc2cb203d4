"""A small model written as one function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Case:
    """``forward(m, x)``, where ``m`` holds the ``parts``.

    Attributes:
        input: A shape, or a function that makes the input.
        parts: Functions that make submodules, parameters and (from plain tensors) buffers.
        on_runtime: False where ExecuTorch's runtime gets the model wrong with no pass at all.
    """

    name: str
    forward: Callable[[Any, torch.Tensor], Any]
    input: tuple[int, ...] | Callable[[], torch.Tensor] = (2, 3, 8, 8)
    _: KW_ONLY
    parts: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    dynamic_shapes: Any = None
    on_runtime: bool = True

    def __str__(self) -> str:
        return self.name

    def build(self) -> tuple[nn.Module, tuple[torch.Tensor]]:
        """A fresh model and its inputs, the same on every call."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = _Model(self.forward, {name: make() for name, make in self.parts.items()})
            # Wide enough for the outputs of a convolution to cross both 0 and 6.
            return model, (self.input() if callable(self.input) else 8 * torch.randn(self.input),)


class _Model(nn.Module):
    def __init__(self, forward: Callable[..., Any], parts: Mapping[str, Any]) -> None:
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, part)
        self.eval()

    def forward(self, x: torch.Tensor) -> Any:
        return self.function(self, x)


def trained(norm: Any) -> Any:
    """A norm layer whose statistics and scales are not the ones that do nothing."""
    with torch.no_grad():
        for tensor in norm.state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 2.0)
    return norm
