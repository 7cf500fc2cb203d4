"""``core.split_resizes``"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from et_passkit.engine import Editor, Program, arguments, is_static, op_name, shape, value
from et_passkit.passes.axis_steps import (
    MOST_PHASES,
    Axis,
    Step,
    progressions,
    separably,
    spatial_axes,
    take,
    unchanged,
)
from et_passkit.passes.legalising import Legalising, require_plain_floats, substitute_results

_MODES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    **dict.fromkeys(("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"), "antialiased"),
}
_REACH = {"linear": 1, "cubic": 2}  # The neighbours on each side that an output may read.
_MOST_SLICES = 64  # Above this, a one-hot matrix compiles faster.


@dataclass(frozen=True)
class Resize:
    node: Node
    axes: list[Axis]
    sizes: tuple[int, ...]

    @property
    def mode(self) -> str:
        return _MODES[op_name(self.node)]

    def whole_factor(self, index: int) -> int | None:
        """By how much an axis grows, if that is a whole number."""
        scales = arguments(self.node)["scale_factors"]
        factor = scales[index] if scales else self.sizes[index] / self.axes[index].size
        return int(factor) if factor == int(factor) else None

    def applied_to(self, signals: Tensor, index: int, size: int) -> Tensor:
        """What the operator itself makes of each row, as the axis ``index``, grown to ``size``."""

        def alone(own: Any, others: Any) -> list[Any]:
            return [own if k == index else others for k in range(len(self.axes))]

        # The other axes get two positions, because the antialiasing kernel mistreats one.
        image = signals.view(1, len(signals), *alone(-1, 1)).expand(-1, -1, *alone(-1, 2))
        args = arguments(self.node) | {"input": image.contiguous()}
        if scales := args["scale_factors"]:
            args["scale_factors"] = alone(scales[index], 1.0)
        else:
            args["output_size"] = alone(size, 2)
        resized = self.node.target(*args.values())  # type: ignore[operator]
        return resized[(0, slice(None), *alone(slice(None), 0))]


class SplitResizes(Legalising[tuple[Node, list[Step]]]):
    """A resize is a fixed linear map along each axis. Its weights are read off the operator.

    nearest                    ->  slices, interleaved
    linear or cubic, by 2, 3…  ->  a depthwise convolution for each phase, interleaved
    any other                  ->  a linear layer

    Traits:
        nearest, nearest_exact, linear, cubic, antialiased: It has that mode.
        1d, 2d, 3d: It has so many spatial axes.
        batched: Its batch is above one.
        aligned: It has ``align_corners``.
        fractional: A factor is not whole.
        inexact: A factor gives no whole size.
        by_2_4_8: All axes grow by the same one of these factors.
        shrinking: An axis gets shorter.
    """

    anchors = tuple(_MODES)

    def match(self, node: Node, program: Program) -> tuple[Node, list[Step]] | None:
        args = arguments(node)
        if "scale_factors" not in args or not is_static(*shape(node), *shape(args["input"])):
            return None
        axes = spatial_axes(value(args["input"]), len(shape(node)) - 2)
        resize = Resize(node, axes, tuple(map(int, shape(node)[2:])))
        factors = {resize.whole_factor(index) for index in range(len(axes))}
        scales = args["scale_factors"] or ()
        has = {
            resize.mode: True,
            f"{len(axes)}d": True,
            "batched": shape(node)[0] > 1,
            "aligned": args.get("align_corners"),
            "fractional": None in factors,
            "inexact": any(a.size * f % 1 for a, f in zip(axes, scales, strict=False)),
            "by_2_4_8": factors in ({2}, {4}, {8}),
            "shrinking": any(new < a.size for new, a in zip(resize.sizes, axes, strict=True)),
        }
        if not self.is_wanted(has):
            return None
        require_plain_floats(node, program)
        if resize.mode.startswith("nearest"):
            return node, [_selection(resize, index) for index in range(len(axes))]
        return node, _interpolations(resize)

    def replace(self, match: tuple[Node, list[Step]], edit: Editor) -> None:
        node, steps = match
        substitute_results(edit, node, [edit.emit(separably, arguments(node)["input"], *steps)])


def _selection(resize: Resize, index: int) -> Step:
    axis, size = resize.axes[index], resize.sizes[index]
    ramp = torch.arange(axis.size, dtype=torch.promote_types(axis.dtype, torch.float32))
    sources = resize.applied_to(ramp[None], index, size)[0].long().tolist()
    if sources == list(range(axis.size)):
        return unchanged

    def slices(phases: list[list[int]]) -> int:
        return sum(len(progressions(phase)) for phase in phases)

    periods = (period for period in range(1, MOST_PHASES + 1) if size % period == 0)
    phases = min(([sources[k::period] for k in range(period)] for period in periods), key=slices)
    if slices(phases) > _MOST_SLICES:
        return _matrix(resize, index)
    return lambda x: axis.interleave([take(x, axis.dim, phase) for phase in phases])


def _interpolations(resize: Resize) -> list[Step]:
    taps = [_taps(resize, index) for index in range(len(resize.axes))]
    match taps:
        case [Tensor() as down, Tensor() as across] if len(down) * len(across) <= MOST_PHASES:
            return _whole_plane(resize, down, across)
    return [_interpolation(resize, index, own) for index, own in enumerate(taps)]


def _taps(resize: Resize, index: int) -> Tensor | None:
    """A row for each phase, if the weights repeat along the axis."""
    factor = resize.whole_factor(index)
    is_periodic = resize.mode in _REACH and not arguments(resize.node)["align_corners"]
    if not (is_periodic and factor and 1 < factor <= MOST_PHASES):
        return None
    reach = _REACH[resize.mode]
    impulses = torch.eye(2 * reach + 1, dtype=resize.axes[index].dtype)
    responses = resize.applied_to(impulses, index, len(impulses) * factor)
    return responses[:, reach * factor : (reach + 1) * factor].T


def _interpolation(resize: Resize, index: int, taps: Tensor | None) -> Step:
    if taps is None:
        return unchanged if resize.whole_factor(index) == 1 else _matrix(resize, index)
    axis = resize.axes[index]
    filters = [axis.filter(phase) for phase in taps]

    def step(x: Tensor) -> Tensor:
        padded = _edges_repeated(x, resize, axis)
        return axis.interleave([phase(padded) for phase in filters])

    return step


def _whole_plane(resize: Resize, down: Tensor, across: Tensor) -> list[Step]:
    """Both axes in one convolution, so that a quantized result is rounded once."""
    height, width = resize.axes
    filters = [[height.depthwise(torch.outer(row, column)) for column in across] for row in down]

    def step(x: Tensor) -> Tensor:
        padded = _edges_repeated(x, resize, width)
        return height.interleave([width.interleave([f(padded) for f in row]) for row in filters])

    return [lambda x: _edges_repeated(x, resize, height), step]


def _edges_repeated(x: Tensor, resize: Resize, axis: Axis) -> Tensor:
    reach = _REACH[resize.mode]
    return take(x, axis.dim, [0] * reach + list(range(axis.size)) + [axis.size - 1] * reach)


def _matrix(resize: Resize, index: int) -> Step:
    axis, size = resize.axes[index], resize.sizes[index]
    axis.require_room_for_matrix(max(size, axis.size))
    return axis.multiply(resize.applied_to(torch.eye(axis.size, dtype=axis.dtype), index, size).T)
