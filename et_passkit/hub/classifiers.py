"""The loader ``timm``: a pretrained classifier, by its name or from a folder."""

from __future__ import annotations

from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from et_passkit.contracts.errors import PasskitError, one_line
from et_passkit.contracts.spec import canonical
from et_passkit.toolchain.parts import Loaded, Loader


class Timm(Loader):
    """Photographs get the model's own preprocessing. ``size`` is that of a square image."""

    options = MappingProxyType({"size": 0})

    def load(self, name: str, is_dynamic: bool, **options: Any) -> Loaded:
        is_folder = Path(name).is_dir()
        name = name if is_folder else canonical(name).removeprefix("timm/")
        try:
            import timm

            model = timm.create_model(f"local-dir:{name}" if is_folder else name, pretrained=True)
        except ImportError as error:
            raise PasskitError(
                f"timm:{name} needs the package {error.name}. Install it."
            ) from error
        except Exception as error:
            raise PasskitError(
                f"timm cannot load {name} ({one_line(error)}). Give a name such as "
                "resnet18.a1_in1k, or a folder."
            ) from error
        stated = timm.data.resolve_model_data_config(model)
        channels, *sides = stated["input_size"]
        if options["size"] < 0:
            raise PasskitError(f"The size is {options['size']}. Give a number of pixels.")
        sides = [options["size"] or side for side in sides]
        example = torch.randn(1, channels, *sides, generator=torch.Generator())
        scaling = {key: list(stated[key]) for key in ("mean", "std")}
        reading = scaling if is_folder else {"preprocessing": f"timm:{name}"}
        return Loaded(model.eval(), (example,), reader_options=reading)
