"""A model that is given as text, such as ``"hf:NAME"``, goes to the loader of that name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from et_passkit.contracts.errors import PasskitError, unknown
from et_passkit.contracts.spec import FLOAT, canonical
from et_passkit.data.files import typed_like
from et_passkit.lowering.capturing import Source
from et_passkit.lowering.request import Request
from et_passkit.planning.saved import SavedData
from et_passkit.toolchain.parts import Loaded, Loader

_SCALING = {"mean", "std", "preprocessing"}


def load(source: Source, request: Request) -> Loaded | None:
    """None for a model that is no text."""
    given = {canonical(str(key)): item for key, item in (source.model_options or {}).items()}
    if not isinstance(source.model, str):
        if given:
            raise PasskitError(
                f"The option {min(given)} is for a model that is given by name, as hf:NAME is. "
                "Leave it out."
            )
        return None
    catalog, (prefix, colon, name) = request.targets[0].catalog, source.model.partition(":")
    if not (colon and name.strip()):
        known = " or ".join(f"{loader}:NAME" for loader in catalog.parts.offers["loader"])
        raise PasskitError(
            f"The model is the text {source.model!r}. Give a torch.nn.Module or an "
            f"ExportedProgram, or a name as {known}."
        )
    if source.inputs is not None or source.dynamic_shapes is not None:
        raise PasskitError(f"{source.model} brings its own inputs and shapes. Give None for those.")
    name = str(Path(name.strip()).expanduser()) if name.strip().startswith("~") else name
    loader: Loader = catalog.parts.build("loader", prefix)
    for key in given.keys() - loader.options.keys():
        raise unknown(f"{canonical(prefix)}:", "option", key, loader.options)
    options = {
        key: typed_like(given.get(key, usual), usual) for key, usual in loader.options.items()
    }
    return loader.load(name.strip(), catalog.target.has_dynamic_shapes, **options)


def with_loaded(
    loaded: Loaded, source: Source, request: Request, saved: SavedData
) -> tuple[Source, Request, str | None]:
    """What the user has given wins. Also a note, if the loader has made the calibration data."""
    shapes, note = loaded.dynamic_shapes, None
    source = replace(source, model=loaded.model, inputs=loaded.inputs, dynamic_shapes=shapes)
    source = replace(source, checks=loaded.checks, model_options=None)
    if (
        loaded.calibration
        and source.calibration is None
        and not saved.calibration
        and _quantizes(request)
    ):
        source = replace(source, calibration=loaded.calibration())
        note = "calibration: none was given, so the model's own output stands in for it."
    constants = {**(loaded.constant_methods or {}), **(request.constant_methods or {})}
    return source, replace(request, constant_methods=constants or None), note


def reader_defaults(loaded: Loaded | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own scaling of pixels replaces all of the model's."""
    own = dict(loaded.reader_options if loaded else {})
    replaced = _SCALING if _SCALING & given.keys() else set()
    return {key: item for key, item in own.items() if key not in replaced}


def _quantizes(request: Request) -> bool:
    quantizer = request.quantizer
    return canonical(quantizer) != FLOAT if isinstance(quantizer, str) else quantizer is not None
