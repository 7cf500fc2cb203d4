"""Models for timing on the CPU. Float kernels take the same time on any weights.

Most are cut to a block or two, since their blocks repeat.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import timm
import torch
import torchvision
import transformers
from torch import Tensor, nn

Subject = tuple[nn.Module, tuple[Tensor, ...]]


class Encoder(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs)[0]


def _sentence(length: int) -> tuple[Tensor, Tensor]:
    return torch.randint(1000, (1, length)), (torch.arange(length) < length - 9).long()[None]


def _image(size: int) -> tuple[Tensor]:
    return (torch.randn(1, 3, size, size),)


def _timm(name: str, size: int = 224, **options: Any) -> Callable[[], Subject]:
    return lambda: (timm.create_model(name, **options), _image(size))


def minilm() -> Subject:
    sizes: Any = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    config = transformers.BertConfig(num_hidden_layers=2, **sizes)
    return Encoder(transformers.BertModel(config, add_pooling_layer=False)), _sentence(128)


def whisper() -> Subject:
    sizes: Any = {"encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 500}
    encoder = transformers.WhisperModel(transformers.WhisperConfig(**sizes)).encoder
    return Encoder(encoder), (torch.randn(1, 80, 1000),)


def unet_block() -> Subject:
    down = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU()
    middle = nn.Conv2d(32, 64, 3, 2, 1), nn.InstanceNorm2d(64, affine=True), nn.ReLU()
    up = nn.Upsample(scale_factor=2), nn.ReflectionPad2d(1), nn.Conv2d(64, 12, 3)
    return nn.Sequential(*down, *middle, *up, nn.PixelShuffle(2)), _image(96)


def wav2vec2() -> Subject:
    sizes: Any = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}
    config = transformers.Wav2Vec2Config(num_hidden_layers=1, conv_dim=[128] * 7, **sizes)
    return Encoder(transformers.Wav2Vec2Model(config)), (torch.randn(1, 16000),)


def t5() -> Subject:
    config = transformers.T5Config(vocab_size=1000, num_layers=1, attn_implementation="eager")
    return Encoder(transformers.T5EncoderModel(config)), _sentence(64)


def torch_encoder() -> Subject:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    return nn.TransformerEncoder(layer, 2), (torch.randn(1, 100, 256),)


def conformer_block() -> Subject:
    gate = nn.Conv1d(144, 288, 1), nn.GLU(1)
    mix = nn.Conv1d(144, 144, 31, padding=15, groups=144), nn.BatchNorm1d(144), nn.SiLU()
    return nn.Sequential(*gate, *mix, nn.Conv1d(144, 144, 1)), (torch.randn(1, 144, 250),)


def decoder_block() -> Subject:
    layers = nn.Upsample(scale_factor=2), nn.Conv2d(32, 32, 3, padding=1), nn.SiLU()
    return nn.Sequential(*layers, nn.Conv2d(32, 32, 1)), (torch.randn(1, 32, 48, 48),)


def resnet18() -> Subject:
    return torchvision.models.resnet18(), _image(160)


HEADLINE: dict[str, Callable[[], Subject]] = {
    "minilm": minilm,
    "whisper": whisper,
    "deit": _timm("deit_tiny_patch16_224", depth=2),
    "convnext": _timm("convnext_atto", depths=(1, 1, 1, 1)),
    "swin": _timm("swin_tiny_patch4_window7_224", 112, img_size=112, depths=(2,), num_heads=(3,)),
    "mobilenet_v3": _timm("mobilenetv3_small_100"),
    "unet_block": unet_block,
}
OTHERS: dict[str, Callable[[], Subject]] = {
    **{model.__name__: model for model in (wav2vec2, t5, torch_encoder)},
    **{model.__name__: model for model in (conformer_block, decoder_block, resnet18)},
    "poolformer": _timm("poolformer_s12", 96),
    "mobilevit": _timm("mobilevit_xxs", 128),
    "efficientnet": _timm("efficientnet_b0", 160),
}


def built(name: str) -> Subject:
    torch.manual_seed(0)
    model, inputs = (HEADLINE | OTHERS)[name]()
    return model.eval(), inputs
