"""The loader ``hf``: a model of transformers, by its name on Hugging Face or from a folder."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.data.text import transformers_package
from et_passkit.hub import decoders, speech
from et_passkit.toolchain.parts import Loaded, Loader

_USUAL_CONTEXT, _USUAL_LENGTH = 1024, 128


class HuggingFace(Loader):
    """A decoder gets a cache of ``context`` tokens. An encoder takes that many at once.

    No code that comes with a model is run.

    Models:
        A decoder: ``forward(tokens, positions)`` gives the next token's logits. It reads only the
            first position. For a target without dynamic shapes it takes one token at a time. The
            default ``context`` is 1,024, or the model's limit.
        An encoder of text: It takes ids and a mask, by default of 128 tokens. It gives its head's
            logits, or else the last hidden states.
        An encoder of images: It takes pixels, and gives the same.
        Whisper: ``encode(spectrogram)`` gives the keys and values that ``decode(tokens, positions,
            *those)`` takes.
    """

    options = MappingProxyType({"context": 0})

    def load(self, name: str, is_dynamic: bool, **options: Any) -> Loaded:
        model = _pretrained(name)
        config = model.config.get_text_config(decoder=True)
        limits = (
            getattr(config, f"max_{key}", 0) for key in ("position_embeddings", "target_positions")
        )
        most, context = next(filter(None, limits), None), options["context"]
        if context < 0 or context == 1 or context > (most or context):
            raise PasskitError(
                f"The context is {context:,} tokens, and {name} takes from 2 to {most or 0:,}. "
                "Give a number in that range."
            )
        if config.model_type == "whisper":
            return speech.loaded(model, context or config.max_target_positions, is_dynamic)
        if config.is_encoder_decoder or model.main_input_name not in ("input_ids", "pixel_values"):
            raise PasskitError(
                f"{name} is a {type(model).__name__}. hf: takes decoders, encoders of text or "
                "images, and whisper. Wrap this one in a module of your own, and lower that."
            )
        if model.main_input_name == "pixel_values":
            return _of_images(model, name)
        usual = _USUAL_CONTEXT if model.can_generate() else _USUAL_LENGTH
        context = context or min(usual, most or usual)
        if model.can_generate():
            return decoders.loaded(model, name, context, is_dynamic)
        ids = torch.randint(config.vocab_size, (1, context), generator=torch.Generator())
        inputs = ids, torch.ones_like(ids)
        return Loaded(_TextEncoder(model).eval(), inputs, reader_options={"tokenizer": name})


class _TextEncoder(nn.Module):
    """It gives the logits of a model with a head, and else the last hidden states."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return _results(self.model(input_ids=input_ids, attention_mask=attention_mask))


class _ImageEncoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Any:
        return _results(self.model(pixel_values=pixel_values))


def _results(outputs: Any) -> Any:
    wanted = [item for key, item in outputs.items() if "logits" in key or key == "pred_boxes"]
    return tuple(wanted) if len(wanted) > 1 else next(iter(wanted), outputs[0])


def _of_images(model: Any, name: str) -> Loaded:
    try:
        stated = transformers_package().AutoImageProcessor.from_pretrained(
            name, trust_remote_code=False
        )
    except Exception as error:
        raise PasskitError(
            f"The preprocessing of {name} cannot be loaded ({one_line(error)}). Save its image "
            "processor beside it."
        ) from error
    pixels = torch.randint(256, (3, 512, 512), dtype=torch.uint8, generator=torch.Generator())
    example = stated(pixels, return_tensors="pt")["pixel_values"]
    scaling = {"mean": stated.image_mean, "std": stated.image_std} if stated.do_normalize else {}
    return Loaded(_ImageEncoder(model).eval(), (example,), reader_options=scaling)


def _pretrained(name: str) -> Any:
    """With the head that it was saved with, in float32. No code of the model's own is run."""
    transformers = transformers_package()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        saved = getattr(transformers, next(iter(config.architectures or ["AutoModel"])))
        options = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": False}
        model, notes = saved.from_pretrained(name, **options)
    except Exception as error:
        raise PasskitError(
            f"The model {name} cannot be loaded ({one_line(error)}). Check its name or path. One "
            "that needs code of its own must be loaded by a function of yours."
        ) from error
    if missing := [key for key in notes["missing_keys"] if "pooler" not in key]:
        raise PasskitError(
            f"{name} lacks the weight {min(missing)}, which would be random. Save the whole model."
        )
    return model.eval()
