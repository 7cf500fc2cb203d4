"""Parts of public architectures that hold several troublesome layers, with random weights."""

from __future__ import annotations

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models.segmentation.deeplabv3 import DeepLabHead
from torchvision.models.swin_transformer import SwinTransformerBlockV2


class UNet(nn.Module):
    """Two levels, with reflected padding, instance norm and both usual ways back up."""

    def __init__(self) -> None:
        super().__init__()
        self.top, self.middle, self.bottom = _unit(3, 8), _unit(8, 16), _unit(16, 16)
        self.merge, self.grow = _unit(32, 16), nn.ConvTranspose2d(16, 8, 4, 4)
        self.last = nn.Conv2d(16, 3, 2, padding="same")

    def forward(self, x: Tensor) -> Tensor:
        top = self.top(x)
        middle = self.middle(functional.max_pool2d(top, 4))
        bottom = self.bottom(functional.avg_pool2d(middle, 2))
        grown = functional.interpolate(bottom, scale_factor=2, mode="bilinear")
        merged = self.merge(torch.cat([middle, grown], 1))
        return self.last(torch.cat([top, self.grow(merged)], 1))


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = DeepLabHead(32, 21, atrous_rates=(2, 4, 6))

    def forward(self, features: Tensor) -> Tensor:
        return functional.interpolate(self.head(features), size=(65, 65), mode="bilinear")


class Gpt2Block(nn.Module):
    """Inside its model, which builds the causal mask."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"n_embd": 64, "n_head": 4, "n_layer": 1, "n_positions": 32, "vocab_size": 8}
        sizes |= {"bos_token_id": 0, "eos_token_id": 0}
        # At the usual 0.02, attention is uniform and adds almost nothing to the residual.
        config = transformers.GPT2Config(**sizes, initializer_range=0.15, use_cache=False)
        self.model = transformers.GPT2Model(config)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.model(inputs_embeds=embeddings).last_hidden_state


def _unit(inputs: int, outputs: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(conv, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())


def _swin_v2() -> nn.Module:
    return SwinTransformerBlockV2(32, 2, window_size=[4, 4], shift_size=[2, 2])


def blocks() -> dict[str, tuple[nn.Module, tuple[Tensor, ...]]]:
    built: dict[str, tuple[nn.Module, tuple[Tensor, ...]]] = {}
    for name, make, shape in (
        ("swin_v2_block", _swin_v2, (1, 8, 8, 32)),
        ("unet", UNet, (1, 3, 32, 32)),
        ("deeplab_head", Segmenter, (1, 32, 9, 9)),
        ("gpt2_block", Gpt2Block, (1, 32, 64)),
    ):
        torch.manual_seed(0)
        built[name] = make().eval(), (torch.randn(shape),)
    return built
