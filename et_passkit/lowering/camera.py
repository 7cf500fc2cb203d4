"""``camera=True``: a model of normalised floats becomes one that takes the camera's bytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, on_disk
from et_passkit.data.preprocessing import Frame, Preprocessing
from et_passkit.engine import Draft, Program, forks, is_static, shape, value
from et_passkit.engine.internals import pytree
from et_passkit.lowering.unit import Method

OPTIONS = ("mean", "std", "preprocessing")
"""Those of the readers that say how the model's pixels are normalised."""

_OVERSHOOT = 16  # Of 255. A cubic resize in float rings this far.


def taking_bytes(method: Method, options: Mapping[str, Any]) -> Method:
    """Its image is now uint8 with the channels last, in the example and the data too."""
    examples = pytree.tree_leaves(method.example)
    images = [k for k, x in enumerate(examples) if _is_image(x)]
    nodes = Program(method.model).user_inputs()
    if len(images) != 1 or not all(
        is_static(*shape(n)) for n in nodes if isinstance(value(n), Tensor)
    ):
        raise PasskitError(
            "camera is for a model of fixed sizes that takes one float32 image of 1 or 3 "
            "channels. Leave it out, or let the model take the bytes itself."
        )
    if method.origin or Program(method.model).is_quantized:
        raise PasskitError(
            "camera must come before quantization. Let the float model take the bytes itself."
        )
    (position,) = images
    frame = Frame.of(examples[position])
    assert frame is not None
    scaling = Preprocessing.of(
        frame, options.get("mean", 0.0), options.get("std", 1.0), options.get("preprocessing")
    )
    axis = frame.axis - 3

    def in_bytes(calls: Sequence[Call], purpose: str = "") -> Iterator[Call]:
        for count, (leaves, tree) in enumerate(map(pytree.tree_flatten, calls), 1):
            pixels = (leaves[position].movedim(axis, -1) * scaling.std + scaling.mean) * 255
            low, high = map(float, pixels.aminmax())
            if purpose and (low < -_OVERSHOOT or high > 255 + _OVERSHOOT):
                raise PasskitError(
                    f"{purpose} batch {count} would be pixels from {low:.0f} to {high:.0f}, if it "
                    f"is {scaling}. Give the mean and the std that it was made with."
                )
            leaves[position] = pixels.round().clamp(0, 255).to(torch.uint8).contiguous()
            yield pytree.tree_unflatten(leaves, tree)

    def normalised(pixels: Tensor) -> Tensor:
        floats = (pixels.to(torch.float32) / 255 - scaling.mean) / scaling.std
        return floats.movedim(-1, axis) if axis != -1 else floats

    (example,) = in_bytes([method.example])
    model = _with_prelude(method, position, normalised, example)
    return replace(
        method.with_model(model),
        example=example,
        dynamic_shapes=None,
        calibration=on_disk(in_bytes(method.calibration, "Calibration")),
        validation=method.validation and on_disk(in_bytes(method.validation, "Validation")),
    )


def _is_image(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype == torch.float32 and bool(Frame.of(item))


def _with_prelude(method: Method, position: int, prelude: Any, example: Call) -> Any:
    """The graph is edited, since a wrapper would change the modules' names."""
    draft = Draft(Program(method.model.module(check_guards=False)))
    draft.open()
    image = draft.program.user_inputs()[position]
    readers, floats = list(image.users), value(image)
    image.meta["val"] = floats.fake_mode.from_tensor(pytree.tree_leaves(example)[position])
    edit = draft.editor(min(readers))
    made = edit.emit(prelude, image)
    made = edit.emit(torch.Tensor.contiguous, made) if floats.is_contiguous() else made
    for reader in readers:
        reader.replace_input_with(image, made)
    forks.generate_code(draft.program)
    return torch.export.export(draft.program.module, *example)
