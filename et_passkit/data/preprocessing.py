"""How a photograph becomes a model's input: our own crop, or that of timm or torchvision."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical

_MODES = {1: "L", 3: "RGB"}
_HOW = "Write timm:NAME, as in timm:resnet18.a1_in1k, or torchvision:ResNet18_Weights.DEFAULT."


@dataclass(frozen=True)
class Frame:
    """How the model wants an image. ``axis`` is that of the channels, in one image."""

    channels: int
    height: int
    width: int
    axis: int

    @classmethod
    def of(cls, example: Tensor) -> Frame | None:
        sizes = tuple(example.shape[-3:])
        if example.dim() in (3, 4) and sizes[0] in _MODES:
            return cls(sizes[0], sizes[1], sizes[2], axis=0)
        if example.dim() in (3, 4) and sizes[2] in _MODES:
            return cls(sizes[2], sizes[0], sizes[1], axis=2)
        return None

    @property
    def mode(self) -> str:
        return _MODES[self.channels]


@dataclass(frozen=True)
class Preprocessing:
    """``fit`` gives the frame's size. Pixels of 0 to 1 then become ``(pixel - mean) / std``."""

    fit: Callable[[Image.Image], Image.Image]
    mean: Tensor
    std: Tensor
    owner: str = ""

    @classmethod
    def of(cls, frame: Frame, mean: Any = 0.0, std: Any = 1.0, named: Any = None) -> Preprocessing:
        """``named`` is ``"timm:NAME"`` or ``"torchvision:WEIGHTS"``, with its own scaling."""

        def covering(image: Image.Image) -> Image.Image:
            return ImageOps.fit(image, (frame.width, frame.height), Image.Resampling.BILINEAR)

        own = cls(covering, *_checked_scaling(mean, std, frame.channels))
        if named is None:
            return own
        library, _, name = map(str.strip, str(named).partition(":"))
        if not own.is_plain:
            raise PasskitError(f"{named} has a mean and a std of its own. Leave yours out.")
        if (
            theirs := {"timm": _of_timm, "torchvision": _of_torchvision}.get(canonical(library))
        ) is None:
            raise PasskitError(f"preprocessing is {named!r}. {_HOW}")
        try:
            fit, mean, std = theirs(name, frame)
        except ImportError as error:
            raise PasskitError(f"{named} needs the package {error.name}. Install it.") from error
        except (ValueError, KeyError, RuntimeError, AttributeError) as error:
            raise PasskitError(
                f"{library} has no classifier {name!r} ({one_line(error)}). {_HOW}"
            ) from error
        return cls(fit, *_checked_scaling(mean, std, frame.channels), str(named))

    @property
    def is_plain(self) -> bool:
        return not self.mean.any() and bool((self.std == 1).all())

    def __str__(self) -> str:
        return f"(pixel / 255 - {_listed(self.mean)}) / {_listed(self.std)}"


def _of_timm(name: str, frame: Frame) -> tuple[Any, Any, Any]:
    import timm
    from torchvision.transforms import Compose

    stated = timm.get_pretrained_cfg(
        canonical(name).removeprefix("timm/"), allow_unregistered=False
    )
    size = {"input_size": (frame.channels, frame.height, frame.width)}
    config = timm.data.resolve_data_config(size, stated.to_dict())
    *resizing, _to_tensor = timm.data.create_transform(**config, normalize=False).transforms
    return Compose(resizing), config["mean"], config["std"]


def _of_torchvision(name: str, frame: Frame) -> tuple[Any, Any, Any]:
    """At another size than the weights', the crop keeps its share of the photograph."""
    from torchvision import models, transforms

    own = models.get_weight(name).transforms()
    size = round(own.resize_size[0] * max(frame.height, frame.width) / own.crop_size[0])
    steps = (
        transforms.Resize(size, own.interpolation),
        transforms.CenterCrop((frame.height, frame.width)),
    )
    return transforms.Compose(steps), own.mean, own.std


def _checked_scaling(mean: Any, std: Any, channels: int) -> tuple[Tensor, Tensor]:
    mean, std = (torch.tensor(numbers, dtype=torch.float32).flatten() for numbers in (mean, std))
    for name, numbers in (("mean", mean), ("std", std)):
        if len(numbers) not in (1, channels):
            raise PasskitError(
                f"{name} has {len(numbers)} numbers, and the image {channels} channels. Give one "
                "number, or one for each channel."
            )
        if not (numbers.abs() <= 1).all():
            raise PasskitError(
                f"{name} is {_listed(numbers)}, but pixels go from 0 to 1. Divide it by 255."
            )
    if not (std > 0).all():
        raise PasskitError(f"std is {_listed(std)}. Give numbers above zero.")
    return mean, std


def _listed(numbers: Tensor) -> str:
    return ",".join(f"{number:.4g}" for number in numbers.tolist())
