"""Kinds of input on which graph passes have gone wrong. Every plan must keep their meaning."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from et_passkit.testing.cases import Case, trained

_BATCH = ({0: Dim("batch", min=1, max=6)},)
_CONV = {"conv": lambda: nn.Conv2d(3, 4, 3)}
_CONV_NORM = {**_CONV, "norm": lambda: trained(nn.BatchNorm2d(4))}


def fake_quantize(x: Tensor, scale: float = 0.1, zero_point: int = 0) -> Tensor:
    """An int8 quantize and dequantize, as PT2E leaves them in a graph."""
    ops, qparams = torch.ops.quantized_decomposed, (scale, zero_point, -128, 127, torch.int8)
    return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *qparams), *qparams)


def cond(condition: Tensor, if_true: Any, if_false: Any, operands: tuple[Tensor, ...]) -> Any:
    """``torch.cond``, without the compilation that each eager call of it costs."""
    if torch.compiler.is_exporting():
        return torch.cond(condition, if_true, if_false, operands)
    return (if_true if condition else if_false)(*operands)


def _noise_is_fresh(m: Any, x: Tensor) -> Tensor:
    """Deterministic as long as every call draws new noise, which is no constant."""
    noise = torch.rand(16)
    fresh = (noise != m.previous).any()
    m.previous.copy_(noise)
    return x * fresh


def _scalars_that_compare_equal(m: Any, x: Tensor) -> tuple[Tensor, ...]:
    """2 is not 2.0, and 0.0 is not -0.0."""
    return x * 2, x * 2.0, 1 / torch.full((3,), 0.0) > 0, 1 / torch.full((3,), -0.0) > 0


def _requantize_after_dropout(m: Any, x: Tensor) -> Tensor:
    """Dropout vanishes; only the pair with equal parameters may follow it."""
    x = fake_quantize(functional.dropout(fake_quantize(x), training=False))
    return fake_quantize(functional.dropout(x, training=False), 0.5, 3)


def _snapshot_of_state(m: Any, x: Tensor) -> Tensor:
    before = m.state.clone()
    m.state.add_(x)
    return before


def _write_through_a_view(m: Any, x: Tensor) -> Tensor:
    y = x.sin()
    blocks = functional.pixel_unshuffle(y, 2)
    y.view(-1).mul_(2)
    return m.conv(blocks) + y.sum()


def _off_the_grid(m: Any, x: Tensor) -> Tensor:
    """A dequantized value that is changed in place is no longer a multiple of its scale."""
    y = fake_quantize(x)
    y[:, :1].add_(0.03)
    return y.view(2, 3, 4, 2, 4, 2).permute(0, 1, 3, 5, 4, 2).reshape(2, 12, 4, 4)


def _value_and_its_copy(m: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    y = x.sin()
    return y, y.clone()


def _block_first(m: Any, x: Tensor) -> Tensor:
    """The shapes of pixel_unshuffle, with the channels in another order."""
    return x.view(-1, 3, 4, 2, 4, 2).permute(0, 3, 5, 1, 2, 4).reshape(-1, 12, 4, 4).sin()


def _channels_last_blocks(m: Any, x: Tensor) -> Tensor:
    """Replacements must end with the old strides, whatever their kernels make of these."""
    y = x.contiguous(memory_format=torch.channels_last).sin()
    return y.reshape(2, 2, 2, 2, 4, 4).permute(0, 3, 4, 1, 5, 2).reshape(2, 2, 8, 8)


def _unused_patterns(m: Any, x: Tensor) -> Tensor:
    """Export keeps values that nothing reads."""
    y = x.sin()
    functional.channel_shuffle(y, 2)
    functional.channel_shuffle(y.cos(), 2).chunk(2, 1)
    functional.pixel_unshuffle(y, 2).sum((2, 3))
    return y


def _branches(m: Any, x: Tensor) -> Tensor:
    return cond(
        x.sum() > 0, lambda t: m.conv(t).relu().sum(1), lambda t: m.conv(t).clone().sum(1), (x,)
    )


CORPUS = (
    Case("random_op", _noise_is_fresh, (4,), parts={"previous": lambda: torch.zeros(16)}),
    Case(
        "constant_is_output",
        lambda m, x: (x.tanh(), m.log_scale.exp()),
        (4,),
        parts={"log_scale": lambda: nn.Parameter(torch.randn(4))},
    ),
    # The runtime reads full(-0.0) as +0.0.
    Case("equal_scalars", _scalars_that_compare_equal, lambda: torch.arange(3), on_runtime=False),
    Case("shared_weight", lambda m, x: m.norm(m.conv(x)) * m.conv(x.cos()), parts=_CONV_NORM),
    Case("cropping_pad", lambda m, x: m.conv(functional.pad(x, (-1, -1, -2, -2))), parts=_CONV),
    Case(
        "vector_between_permutes",
        lambda m, x: (x.permute(0, 2, 3, 1) * m.gain).permute(0, 3, 1, 2),
        (1, 6, 1, 1),
        parts={"gain": lambda: nn.Parameter(torch.randn(6))},
    ),
    Case("requantize_after_dropout", _requantize_after_dropout, (8,)),
    Case("mean_over_dim_none", lambda m, x: x - x.mean(dim=None, keepdim=True), (2, 3, 4)),
    Case("snapshot_of_state", _snapshot_of_state, (4,), parts={"state": lambda: torch.zeros(4)}),
    Case(
        "write_through_a_view", _write_through_a_view, parts={"conv": lambda: nn.Conv2d(12, 2, 1)}
    ),
    Case("off_the_grid", _off_the_grid),
    Case("value_and_its_copy", _value_and_its_copy),
    Case("block_first_order", _block_first, dynamic_shapes=_BATCH),
    # The runtime cannot view a channels-last tensor.
    Case("channels_last_blocks", _channels_last_blocks, (2, 8, 4, 4), on_runtime=False),
    Case("unused_patterns", _unused_patterns, (2, 4, 4, 4)),
    Case("branches", _branches, parts=_CONV),
    Case(
        "in_place_activation",
        lambda m, x: m.norm(m.conv(x)).relu_().sum((2, 3)),
        parts=_CONV_NORM,
        dynamic_shapes=_BATCH,
    ),
)
