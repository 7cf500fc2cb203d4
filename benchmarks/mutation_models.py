"""Small models for `benchmarks.mutation`, with the thresholds and guards that real ones have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from et_passkit.testing import Case, fake_quantize, trained

IMAGE, TOKENS = (1, 3, 12, 12), (2, 6, 16)
_CNN: dict[str, Callable[[], Any]] = {
    "stem": lambda: nn.Conv2d(3, 8, 3, padding=1),
    "norm": lambda: trained(nn.BatchNorm2d(8)),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, padding=1, groups=8),
    "gate": lambda: nn.Linear(8, 8),
}
_LAYERS: dict[str, Callable[[], Any]] = {
    "first": lambda: nn.Linear(16, 16),
    "second": lambda: nn.Linear(16, 16),
    "norm": lambda: trained(nn.LayerNorm(16)),
}


def mobile_block(m: Any, x: Tensor) -> Tensor:
    y = functional.hardtanh(m.norm(m.stem(x)), 0.0, 6.0)
    z = functional.hardswish(m.depthwise(y))
    z = z * m.gate(z.mean((2, 3))).sigmoid()[..., None, None]
    return functional.avg_pool2d(functional.leaky_relu(y + z, 0.1), 3, 2, 1, False, False)


def detector(m: Any, x: Tensor) -> Tensor:
    y = functional.silu(m.stem(functional.pad(x, (1, 0, 1, 0), value=0.5)))
    y = functional.max_pool2d(y, 2)
    scores = m.depthwise(y).sigmoid()
    boxes = (y.clamp(max=4.135).exp() * 16.0).clamp(0.0, 640.0)
    return torch.where(scores >= 0.5, boxes, boxes * 0.25)


def attention(m: Any, x: Tensor) -> Tensor:
    y = m.norm(x)
    scores = m.first(y) @ y.transpose(1, 2) * 0.25
    hidden = torch.ones(6, 6).triu(1) > 0.5
    return x + functional.gelu(m.second(scores.masked_fill(hidden, -1e4).softmax(-1) @ y))


def rms_norm(m: Any, x: Tensor) -> Tensor:
    y = m.first(x)
    y = y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return m.second(functional.silu(y)) * y


def cosine(m: Any, x: Tensor) -> Tensor:
    a = x / (x.square().sum(-1, keepdim=True).sqrt() + 1e-12)
    b = m.first(x)
    return (a * b / b.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-8)).sum(-1)


def log_mel(m: Any, x: Tensor) -> Tensor:
    power = (x.nan_to_num(0.0, 100.0, -100.0).square() + 1e-10).log10()
    return (torch.maximum(power, power.amax(-1, keepdim=True) - 8.0) + 4.0) / 4.0


def thresholds(m: Any, x: Tensor) -> Tensor:
    steps = (x >= 0.5).float() + (x * 2.0 <= -1.0).float() + (m.first(x).relu() > 0.0).float()
    return steps + (x * 4.0).round() / 4.0 + x.floor().remainder(3.0)


def positions(m: Any, x: Tensor) -> Tensor:
    index = torch.arange(x.shape[0]).clamp(max=200).unsqueeze(1)
    return x.cumsum(0) / 8.0 + (index // 32).float() + (index >= 100).float()


def tokens(m: Any, x: Tensor) -> Tensor:
    kept = (x != 0) & (x < 20)
    return m.table(x.clamp(0, 24).remainder(10)) * kept.unsqueeze(-1) + (x >= 3).unsqueeze(-1)


def quantized(m: Any, x: Tensor) -> Tensor:
    y = fake_quantize(m.stem(fake_quantize(x, 0.1, 3)).relu(), 0.05, -128)
    return fake_quantize(m.depthwise(y) + y, 0.08, 5)


def ranking(m: Any, x: Tensor) -> Tensor:
    y = m.second(m.first(x).tanh() * 3.0)
    return y.argmax(-1) + y.topk(3, -1)[1].sum(-1)


def _in(dtype: torch.dtype) -> Case:
    def forward(m: Any, x: Tensor) -> Tensor:
        return m.second(m.norm(x * 2.0 + 0.5).relu()) * 1.5

    parts = {name: lambda make=make: make().to(dtype) for name, make in _LAYERS.items()}
    name = str(dtype).removeprefix("torch.")
    return Case(name, forward, lambda: torch.randn(TOKENS).to(dtype), parts=parts)


def _unit(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randn(shape)


_CASES = (
    *(Case(f.__name__, f, _unit(*IMAGE), parts=_CNN) for f in (mobile_block, detector, quantized)),
    *(
        Case(f.__name__, f, _unit(*TOKENS), parts=_LAYERS)
        for f in (attention, rms_norm, cosine, log_mel, thresholds, ranking)
    ),
    Case("positions", positions, _unit(8, 4), dynamic_shapes=({0: Dim("n", min=2, max=512)},)),
    Case(
        "tokens",
        tokens,
        lambda: torch.zeros(2, 12, dtype=torch.long),
        parts={"table": lambda: nn.Embedding(12, 4)},
    ),
    _in(torch.bfloat16),
    _in(torch.float16),
)
MODELS = {case.name: case for case in _CASES}
