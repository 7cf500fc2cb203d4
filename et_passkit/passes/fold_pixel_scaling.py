"""``core.fold_pixel_scaling``"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import functional

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    arguments,
    float_weight,
    is_tensor,
    only_user,
    op_name,
    operand,
    require,
    shape,
    value,
)
from et_passkit.engine.convolution import times_inputs
from et_passkit.passes.legalising import require_plain_floats

_REARRANGING = ("permute", "transpose", "movedim", "unsqueeze")
_MOVING = (*_REARRANGING, "clone", "to")
_SCALING = ("add", "sub", "mul", "div")


@dataclass(frozen=True)
class ScaledPixels:
    """``steps`` lead from the bytes to the convolution, or to the zero padding before it."""

    conv: Convolution
    pad: Node | None
    steps: list[Node]
    gain: Tensor
    offset: Tensor

    @property
    def pixels(self) -> Node:
        return operand(self.steps[0])

    @property
    def is_padded(self) -> bool:
        return bool(self.pad or self.conv.padding is None or any(self.conv.padding))


@dataclass(frozen=True)
class FoldPixelScaling(Rewrite[ScaledPixels]):
    """Each step that normalises an image of bytes is a pass over it, and rounds it once more.

        conv((pixels.float() / 255 - mean) / std, w, b)  ->  conv(pixels.float(), w', b')

    Padding must stand for the mean. A padded layer therefore keeps one subtraction.

    Attributes:
        pixels_at_once: For a chip that is slow at few channels: the subtraction, which is a
            depthwise layer, takes runs of so many pixels.
    """

    pixels_at_once: int = 1

    anchors = ("convolution",)
    verb = "given the bytes"

    def match(self, node: Node, program: Program) -> ScaledPixels | None:
        if (conv := Convolution.at(node)) is None or conv.transposed:
            return None
        is_padding = op_name(conv.input) == "pad" and _adds_zeros(conv.input)
        pad, steps = conv.input if is_padding else None, list[Node]()
        source = operand(pad) if pad else conv.input
        while op_name(source) in (*_MOVING, *_SCALING) and _follows_operand(source, program):
            steps.insert(0, source)
            source = operand(source)
        is_bytes = source in program.user_inputs() and value(source).dtype == torch.uint8
        if not (is_bytes and any(op_name(step) in _SCALING for step in steps)):
            return None
        require_plain_floats(conv.input, program)
        computed = itertools.dropwhile(_is_moving_bytes, steps)
        is_float = all(value(step).dtype == torch.float32 for step in computed)
        require(is_float, "the pixels are not scaled in float32")
        offset, white = (_by_channel(steps, level, program) for level in (0, 255))
        return ScaledPixels(conv, pad, steps, (white - offset) / 255, offset)

    def check(self, found: ScaledPixels, program: Program) -> None:
        shared = (n for n in (*found.steps, *filter(None, [found.pad])) if not only_user(n))
        require(not any(shared), "the scaled pixels are also used elsewhere")
        require(not program.is_written(found.pixels), "the model writes to the pixels")
        require(found.gain.isfinite().all() and found.gain.all(), "a channel has no finite scale")
        for role, node in (("weight", found.conv.weight), ("bias", found.conv.bias)):
            if node is not None:
                float_weight(node, program, role)

    def replace(self, found: ScaledPixels, edit: Editor) -> None:
        conv, program = found.conv, edit.program
        weight = float_weight(conv.weight, program).double()
        bias = float_weight(conv.bias, program).double() if conv.bias else 0.0
        x = edit.emit(lambda pixels: pixels.to(torch.float32), found.pixels)
        for step in (step for step in found.steps if op_name(step) in _REARRANGING):
            x = edit.call_like(step, input=x)
        if not found.is_padded:
            bias = bias + times_inputs(weight, found.offset).flatten(1).sum(1)
        elif found.offset.any():
            x = self._shifted(x, (found.offset / found.gain).float(), edit)
        if found.pad:
            x = edit.call_like(found.pad, input=x)
        changes = {"bias": bias.float()} if isinstance(bias, Tensor) else {}
        weight = times_inputs(weight, found.gain).float()
        new = conv.rebuild(edit, input=edit.strided_like(x, conv.node), weight=weight, **changes)
        edit.substitute(conv.node, new, [*found.steps, *filter(None, [found.pad])])

    def _shifted(self, x: Node, shifts: Tensor, edit: Editor) -> Node:
        """By a layer's bias, which is exact. The constant of a sum would be rounded to 8 bits."""
        if len(shape(x)) == 4 and value(x).stride(1) == 1:
            shifts = shifts.repeat(math.gcd(self.pixels_at_once, shape(x)[3]))
        ones = edit.constant(torch.ones(len(shifts), *[1] * (len(shape(x)) - 1)), "ones", ())
        return edit.emit(_shifted_in_runs, x, ones, edit.constant(shifts, "shifts", ()))


def _is_moving_bytes(step: Node) -> bool:
    return op_name(step) in _MOVING and value(step).dtype == torch.uint8


def _adds_zeros(pad: Node) -> bool:
    args = arguments(pad)
    is_spatial = len(args["pad"]) <= 2 * (len(shape(pad)) - 2)
    return is_spatial and args.get("mode", "constant") == "constant" and not args["value"]


def _follows_operand(node: Node, program: Program) -> bool:
    """Whether it is linear in its first operand, and all else about it is fixed."""
    first, *others = node.all_input_nodes or [node]
    is_fixed = node.args[:1] == (first,) and first not in node.args[1:]
    is_alike = is_tensor(first) and value(first).numel() == value(node).numel()
    is_exact = arguments(node).get("rounding_mode") is None
    return is_fixed and is_alike and is_exact and all(map(program.is_constant, others))


def _run(steps: list[Node], x: Tensor, program: Program) -> Tensor:
    for step in steps:
        known = {n: program.constant(n) for n in step.all_input_nodes[1:]} | {operand(step): x}
        args, kwargs = map_arg((step.args, step.kwargs), known.__getitem__)
        x = x if op_name(step) == "to" else step.target(*args, **kwargs)  # type: ignore[operator]
    return x


def _by_channel(steps: list[Node], level: int, program: Program) -> Tensor:
    """What an image of one grey becomes."""
    grey = torch.full(shape(operand(steps[0])), level, dtype=torch.float64)
    rows = _run(steps, grey, program).transpose(0, 1).flatten(1)
    require((rows == rows[:, :1]).all(), "the scaling differs from pixel to pixel")
    return rows[:, 0]


def _shifted_in_runs(x: Tensor, ones: Tensor, shifts: Tensor) -> Tensor:
    """A run of pixels is the channels of one, which is a view where channels lie innermost."""
    if len(shifts) == x.shape[1]:
        return getattr(functional, f"conv{x.dim() - 2}d")(x, ones, shifts, groups=len(shifts))
    pixels = x.permute(0, 2, 3, 1)
    runs = pixels.reshape(*pixels.shape[:2], -1, len(shifts)).permute(0, 3, 1, 2)
    shifted = functional.conv2d(runs, ones, shifts, groups=len(shifts))
    return shifted.permute(0, 2, 3, 1).reshape(pixels.shape).permute(0, 3, 1, 2)
