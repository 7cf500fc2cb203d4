"""Layers that users report trouble with, and their relatives, each between ordinary layers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from et_passkit.testing import trained

IMAGE, SIGNAL, VOLUME, TOKENS = (1, 3, 18, 18), (1, 3, 50), (1, 3, 6, 8, 8), (1, 16, 32)
_LAYERS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[Tensor, ...]]] = {}
_CONVOLUTIONS = {3: nn.Conv1d, 4: nn.Conv2d, 5: nn.Conv3d}
_LOWEST = torch.finfo(torch.float32).min


def layers() -> dict[str, tuple[nn.Module, tuple[Tensor, ...]]]:
    """Each model with its inputs, the same on every call."""
    built = {}
    for name, (make, shape, masks) in _LAYERS.items():
        torch.manual_seed(0)
        built[name] = make().eval(), (torch.randn(shape), *masks)
    return built


class _Attention(nn.Module):
    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        self.qkv, self.attend, self.out = nn.Linear(32, 96), attend, nn.Linear(32, 32)

    def forward(self, x: Tensor, *masks: Tensor) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(self.attend(*heads, *masks).transpose(1, 2).flatten(2))


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


def _between(
    name: str, layer: Callable[[], nn.Module], shape: tuple[int, ...] = IMAGE, channels: int = 8
) -> None:
    conv = _CONVOLUTIONS[len(shape)]

    def make() -> nn.Module:
        return nn.Sequential(conv(3, 8, 3, padding=1), layer(), conv(channels, 4, 1))

    _LAYERS[name] = make, shape, ()


def _layer(kind: Callable[..., nn.Module], *args: Any, **kwargs: Any) -> Callable[[], nn.Module]:
    return lambda: kind(*args, **kwargs)


def _with_planes(*planes: Callable[[Tensor], Tensor]) -> Callable[[], nn.Module]:
    return lambda: _Function(lambda x: torch.cat([x, *(plane(x) for plane in planes)], 1))


def _attention(name: str, attend: Callable[..., Tensor], *masks: Tensor) -> None:
    _LAYERS[name] = _layer(_Attention, attend), TOKENS, masks


def _by_hand(masked: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda q, k, v, *given: masked(q @ k.transpose(-1, -2) / 4, *given).softmax(-1) @ v


def _fused(**options: Any) -> Callable[..., Tensor]:
    return lambda *operands: functional.scaled_dot_product_attention(*operands, **options)


def _cosine(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = functional.normalize(q, dim=-1) @ functional.normalize(k, dim=-1).transpose(-1, -2)
    return (scores * 10 + _WINDOWS).softmax(-1) @ v


def _recurrent(name: str, cell: Callable[[], nn.Module]) -> None:
    _LAYERS[name] = cell, (1, 3, 16), ()


def _hidden(keep: Tensor, depth: float) -> Tensor:
    return torch.zeros(keep.shape).masked_fill(~keep, depth)


_PAST = torch.ones(16, 16, dtype=torch.bool).tril()
_UNPADDED = (torch.arange(16) < 11).view(1, 1, 1, 16)
_LEFT_PADDED = _PAST & (torch.arange(16) > 2)
_WINDOWS = torch.block_diag(torch.ones(8, 8), torch.ones(8, 8)) * 100 - 100
_FUTURE = {depth: _hidden(_PAST, depth) for depth in (-math.inf, _LOWEST, -1e4)}

_attention("causal_attention", _fused(is_causal=True))
_attention("cosine_attention_with_mask", _cosine)
_attention("boolean_mask", _fused(attn_mask=_LEFT_PADDED))
_attention("infinite_mask", _by_hand(lambda s: s + _FUTURE[-math.inf]))
_attention("lowest_mask", _by_hand(lambda s: s + _FUTURE[_LOWEST]))
_attention("shallow_mask", _fused(attn_mask=_FUTURE[-1e4]))
_attention("filled_mask", _by_hand(lambda s: s.masked_fill(~_PAST, -math.inf)))
_attention("shallow_filled_mask", _by_hand(lambda s: s.masked_fill(~_PAST, -1e4)))
_attention("boolean_mask_input", _fused(), _LEFT_PADDED)
_attention("infinite_mask_input", _fused(), _hidden(_UNPADDED, -math.inf))
_attention("lowest_mask_input", _by_hand(torch.add), _hidden(_UNPADDED, _LOWEST))
_attention("keep_mask_input", _by_hand(lambda s, keep: s + (1 - keep) * -1e4), _UNPADDED.float())
_attention("filled_mask_input", _by_hand(lambda s, keep: s.masked_fill(~keep, -1e9)), _UNPADDED)

_between("transposed_conv_stride_3", _layer(nn.ConvTranspose2d, 8, 8, 3, stride=3))
_between("transposed_conv_stride_4", _layer(nn.ConvTranspose2d, 8, 8, 8, 4, 2))
_between("transposed_conv_sparse", _layer(nn.ConvTranspose2d, 8, 8, 2, (3, 2), 0, (1, 0)))
_between("transposed_conv_grouped", _layer(nn.ConvTranspose2d, 8, 8, 4, 2, 1, groups=8))
_between("transposed_conv1d", _layer(nn.ConvTranspose1d, 8, 8, 16, 8, 4), SIGNAL)
_between("conv3d", _layer(nn.Conv3d, 8, 8, 3, stride=2), VOLUME)
_between("long_stride_padded", _layer(nn.Conv2d, 8, 8, 7, 4, 3))
_between("even_kernel_same_padding", _layer(nn.Conv2d, 8, 8, 4, padding="same"))
_between("odd_kernel_same_padding", _layer(nn.Conv2d, 8, 8, 3, padding="same"))
_between("same_padding_1d", _layer(nn.Conv1d, 8, 8, 4, padding="same", dilation=3), SIGNAL)
for _mode in ("reflect", "replicate", "circular"):
    _between(f"{_mode}_padding", _layer(nn.Conv2d, 8, 8, 3, padding=1, padding_mode=_mode))
    _between(f"{_mode}_1d", _layer(nn.Conv1d, 8, 8, 7, padding=3, padding_mode=_mode), SIGNAL)

_between("bilinear_upsample", _layer(nn.Upsample, scale_factor=2, mode="bilinear"))
_between("bilinear_aligned", _layer(nn.Upsample, (33, 40), mode="bilinear", align_corners=True))
_between("bilinear_shrinking", _layer(nn.Upsample, (7, 12), mode="bilinear"))
_between("bicubic_upsample", _layer(nn.Upsample, scale_factor=2, mode="bicubic"))
_between("nearest_by_3", _layer(nn.Upsample, scale_factor=3))
_between("nearest_by_one_and_a_half", _layer(nn.Upsample, scale_factor=1.5))
_between("linear_upsample_1d", _layer(nn.Upsample, scale_factor=4, mode="linear"), SIGNAL)

_between("instance_norm", _layer(nn.InstanceNorm2d, 8, affine=True))
_between("instance_norm_1d", _layer(nn.InstanceNorm1d, 8), SIGNAL)
_between("instance_norm_tracked", lambda: trained(nn.InstanceNorm2d(8, 1e-5, 0.1, True, True)))
_between("instance_norm_3d", _layer(nn.InstanceNorm3d, 8), VOLUME)
_between("group_norm", _layer(nn.GroupNorm, 2, 8))
_between("l2_normalised_pixels", _layer(_Function, functional.normalize))
_between("l2_by_hand", _layer(_Function, lambda x: x / x.norm(dim=-1, keepdim=True)), SIGNAL)

_between("mish", nn.Mish)
_between("softplus", nn.Softplus)
_between("prelu_1d", _layer(nn.PReLU, 8), SIGNAL)
_between("clipped", _layer(_Function, lambda x: x.clip(-0.5, 0.5) + x.clamp_max(0.2)))
_between("floored", _layer(_Function, lambda x: (x * x).clamp_min(0.1)))
_between("filled_padding", _layer(nn.ConstantPad2d, 1, -4.0))
_between("cropping_padding", _layer(nn.ZeroPad2d, (-1, -2, 0, 1)))
_between("running_sum", _layer(_Function, lambda x: x.cumsum(-1)))
_between("rms_norm", _layer(nn.RMSNorm, 18))
_between("other_spellings", _layer(_Function, lambda x: x.mT.max(x.swapaxes(2, 3).tanh())))
_between("narrowed", _layer(_Function, lambda x: x.addcmul(x, x.tanh()).narrow(2, 1, 5)))
_between("expanded_gate", _layer(_Function, lambda x: x * x[:, :1].sigmoid().expand_as(x)))

_between("wide_max_pool", _layer(nn.MaxPool2d, 6), (1, 3, 36, 36))
_between("wide_overlapping_max_pool", _layer(nn.MaxPool2d, 7, 5, 3))
_between("dilated_max_pool", _layer(nn.MaxPool2d, 3, 2, 1, 2))
_between("max_pool_1d", _layer(nn.MaxPool1d, 3, 2, 1), SIGNAL)
_between("adaptive_max_pool", _layer(nn.AdaptiveMaxPool2d, (5, 3)))
_between("wide_average_pool", _layer(nn.AvgPool2d, 12), (1, 3, 36, 36))
_between("padded_average_pool", _layer(nn.AvgPool2d, 3, 2, 1))
_between("padded_average_pool_1d", _layer(nn.AvgPool1d, 2, 2, 1), SIGNAL)
_between("average_without_padding", _layer(nn.AvgPool2d, 3, 1, 1, count_include_pad=False))
_between("padded_ceil_average_pool", _layer(nn.AvgPool2d, 3, 2, 1, ceil_mode=True))
_between("adaptive_average_pool", _layer(nn.AdaptiveAvgPool2d, (7, 4)))
_between(
    "ceil_mode_pools",
    lambda: nn.Sequential(nn.MaxPool2d(3, 2, ceil_mode=True), nn.AvgPool2d(2, 2, ceil_mode=True)),
)

_between("constant_plane", _with_planes(lambda x: torch.full((1, 1, 18, 18), 0.5)), channels=9)
_between("plane_of_ones", _with_planes(lambda x: torch.ones_like(x[:, :1])), channels=9)
_between(
    "coordinate_planes",
    _with_planes(
        lambda x: torch.linspace(-1, 1, 18).expand(1, 1, 18, 18),
        lambda x: (torch.arange(18).float() / 17).view(1, 1, 18, 1).repeat(1, 1, 1, 18),
    ),
    channels=10,
)

_recurrent("lstm", _layer(nn.LSTM, 16, 16, batch_first=True))
_recurrent("bidirectional_gru", _layer(nn.GRU, 16, 16, batch_first=True, bidirectional=True))
