"""Ten models for measuring what passes do on a vendor's toolchain. Weights are random."""

from __future__ import annotations

from collections.abc import Callable

import timm.models
import torch
import torchvision
from torch import Tensor, nn

IMAGE = (1, 3, 64, 64)


class Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.reduce = nn.Linear(channels, channels // 4)
        self.expand = nn.Linear(channels // 4, channels)

    def forward(self, x: Tensor) -> Tensor:
        n, c, h, w = x.shape
        pooled = x.sum((2, 3)) / (h * w)
        return x * self.expand(self.reduce(pooled).relu()).sigmoid().view(n, c, 1, 1)


def conv_relu(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), nn.ReLU())


def block_first_space_to_depth(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    blocks = x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, 4 * c, h // 2, w // 2)


def strided_slices(x: Tensor) -> Tensor:
    return torch.cat([x[:, :, row::2, col::2] for col in (0, 1) for row in (0, 1)], 1)


def espcn() -> nn.Module:
    head = nn.Conv2d(16, 12, 3, padding=1)
    return nn.Sequential(conv_relu(3, 32, 5), conv_relu(32, 16), head, nn.PixelShuffle(2))


def space_to_depth() -> nn.Module:
    return nn.Sequential(
        conv_relu(3, 16, stride=2),
        Apply(block_first_space_to_depth),
        conv_relu(64, 32, 1),
        conv_relu(32, 32),
    )


def focus() -> nn.Module:
    return nn.Sequential(Apply(strided_slices), conv_relu(12, 32), conv_relu(32, 32, stride=2))


def keyword_spotter() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((40, 32, 1), (32, 48, 2), (48, 64, 2)):
        layers += [nn.Conv1d(inputs, outputs, 9, stride, 4), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 12))


def squeeze_excite() -> nn.Module:
    return nn.Sequential(
        conv_relu(3, 32, stride=2),
        SqueezeExcite(32),
        conv_relu(32, 64, stride=2),
        SqueezeExcite(64),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def vit(blocks: int = 6) -> nn.Module:
    return timm.models.VisionTransformer(
        img_size=64, patch_size=8, embed_dim=64, depth=blocks, num_heads=4, num_classes=10
    )


def convnext() -> nn.Module:
    return timm.models.ConvNeXt(
        depths=(1, 1, 1, 1), dims=(16, 32, 64, 128), num_classes=10, ls_init_value=0.5
    )


ZOO: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "espcn": (espcn, IMAGE),
    "space_to_depth": (space_to_depth, IMAGE),
    "focus": (focus, IMAGE),
    "keyword_spotter": (keyword_spotter, (1, 40, 100)),
    "squeeze_excite": (squeeze_excite, IMAGE),
    "squeezenet": (lambda: torchvision.models.squeezenet1_1(num_classes=10), IMAGE),
    "vit": (vit, IMAGE),
    "convnext": (convnext, IMAGE),
    "shufflenet": (lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=10), IMAGE),
    "mobilenet_v2": (lambda: torchvision.models.mobilenet_v2(num_classes=10), IMAGE),
}
QUICK = ZOO | {"vit": (lambda: vit(blocks=1), IMAGE)}
"""For checking and timing the host. Cycles need more blocks, since most of the last is dropped."""


def build(make: Callable[[], nn.Module], shape: tuple[int, ...]) -> tuple[nn.Module, tuple[Tensor]]:
    """A model and its inputs, with batch-norm statistics that keep activations alive."""
    torch.manual_seed(0)
    model = make()
    norms = [m for m in model.modules() if isinstance(m, (nn.BatchNorm1d, nn.BatchNorm2d))]
    for norm in norms:
        norm.momentum = 1.0
    if norms:
        with torch.no_grad():
            model.train()(torch.randn(8, *shape[1:]))
    return model.eval(), (torch.randn(shape),)
