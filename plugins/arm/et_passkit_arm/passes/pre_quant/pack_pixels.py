"""``arm.pack_pixels``"""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    float_weight,
    is_pointwise,
    only_user,
    op_name,
    require,
    shape,
)
from et_passkit_arm.planning.limits import CHANNELS_PER_STEP, TAPS_PER_STEP
from et_passkit_arm.storage import reinterpret, require_static_float32

_PACK = 2  # Pixels: as many of three or four channels as fill one step of the multipliers.
# Packing must save a fifth of the steps. That is a margin, not a measurement: it covers the larger
# weights, and `tune` can overrule it.
_LEAST_GAIN = 1.25
# The layers on either side need the rest. By Vela's estimates 0.75 still gains, and 0.84 loses.
_MOST_OF_CACHE = 0.75
_ACTIVATIONS = "relu relu6 hardtanh leaky_relu silu hardswish gelu sigmoid tanh".split()


@dataclass(frozen=True)
class PackedConvolution:
    """A convolution with few input channels, and its form over pairs of pixels."""

    conv: Convolution
    left: int
    """The padding on the left."""

    @property
    def result(self) -> Node:
        """The activation if there is one, which is fused only straight after the convolution."""
        user = only_user(self.conv.node)
        return user if user and op_name(user) in _ACTIVATIONS else self.conv.node

    @property
    def outputs(self) -> int:
        """How many output pixels belong to one pair."""
        return _PACK // self.conv.stride[1]

    @property
    def padding(self) -> int:
        return math.ceil(self.left / _PACK)

    @property
    def starts(self) -> list[int]:
        """Where the kernel of each output pixel starts in the packed kernel."""
        return [self.padding * _PACK - self.left + k for k in range(self.outputs)]

    @property
    def taps(self) -> int:
        return math.ceil((self.starts[-1] + self.conv.kernel[1]) / _PACK)

    @property
    def width(self) -> int:
        """The width of the packed result, in output pixels."""
        pairs = shape(self.conv.input)[3] // _PACK + 2 * self.padding - self.taps + 1
        return pairs * self.outputs


@dataclass(frozen=True)
class PackPixels(Rewrite[PackedConvolution]):
    """The multipliers take 8 input channels at a time, so 3 channels leave most of them idle.

        conv(x, w)  ->  conv(x with each pair of pixels as one, w to match)

    With channels innermost the pairs are a view, and the kernel needs about half the taps.

    Attributes:
        chains_elementwise: Whether the chip applies elementwise operators to a convolution's
            result for free. A view between them ends that.
        cache_bytes: The cache's size, if feature maps lie in DRAM. A view must be stored whole.
    """

    chains_elementwise: bool = False
    cache_bytes: int | None = None

    anchors = ("convolution",)
    verb = "packed"

    def match(self, node: Node, program: Program) -> PackedConvolution | None:
        conv = Convolution.at(node)
        if conv is None or conv.transposed or len(conv.kernel) != 2 or conv.padding is None:
            return None
        plain = conv.groups == 1 and conv.dilation == (1, 1) and conv.stride[1] <= _PACK
        if not plain or shape(conv.weight)[1] * _PACK > CHANNELS_PER_STEP:
            return None
        found, (rows, columns) = PackedConvolution(conv, conv.padding[1]), conv.kernel
        steps = [math.ceil(rows * taps / TAPS_PER_STEP) for taps in (columns, found.taps)]
        return found if steps[0] >= _LEAST_GAIN * steps[1] else None

    def check(self, found: PackedConvolution, program: Program) -> None:
        conv = found.conv
        require_static_float32(conv.input)
        require(shape(conv.input)[3] % _PACK == 0, "its input has an odd width")
        # A spare column would need a crop, and would skew the range that calibration finds.
        require(found.width == shape(conv.node)[3], "pairs would give another number of columns")
        user = only_user(conv.node)
        require(not user or op_name(user) != "batch_norm", "a batch norm has yet to fold into it")
        if found.outputs > 1:  # The result is then a view of the packed one.
            user = only_user(found.result)
            is_chained = self.chains_elementwise and user is not None and is_pointwise(user)
            require(not is_chained, "the chip fuses the next operator into it as it is")
            require(
                not any(map(_crops, found.result.users)),
                "the next layer's stride leaves pixels unread, and cropping a view is a copy",
            )
            room = _MOST_OF_CACHE * (self.cache_bytes or math.inf)
            require(math.prod(shape(conv.node)) <= room, "its result would spill from the cache")
        for role, node in (("weight", conv.weight), ("bias", conv.bias)):
            if node is not None:
                float_weight(node, program, role)

    def replace(self, found: PackedConvolution, edit: Editor) -> None:
        conv = found.conv
        assert conv.padding is not None
        weight = float_weight(conv.weight, edit.program)
        shifted = weight.new_zeros(found.outputs, *weight.shape[:3], found.taps * _PACK)
        for kernel, start in zip(shifted, found.starts, strict=True):
            kernel[..., start : start + conv.kernel[1]] = weight
        _, _, height, width = shape(conv.input)
        pairs = edit.emit(reinterpret, conv.input, height, width // _PACK)
        packed = conv.rebuild(
            edit,
            input=edit.strided_like(pairs, conv.node),
            weight=shifted.flatten(0, 1).unflatten(3, (-1, _PACK)).movedim(4, 1).flatten(1, 2),
            bias=conv.bias and float_weight(conv.bias, edit.program).repeat(found.outputs),
            stride=(conv.stride[0], 1),
            padding=(conv.padding[0], found.padding),
        )
        old = found.result
        if old is not conv.node:
            packed = edit.call_like(old, input=packed)
        _, _, height, width = shape(old)
        result = packed if found.outputs == 1 else edit.emit(reinterpret, packed, height, width)
        edit.substitute(old, result)


def _crops(node: Node) -> bool:
    """TOSA's windows must end with the padded image, so the backend slices off what is left."""
    conv = Convolution.at(node)
    if conv is None or conv.transposed or conv.padding is None:
        return False
    axes = shape(conv.input)[2:], conv.kernel, conv.stride, conv.padding, conv.dilation
    return any(
        (size + 2 * padding - dilation * (kernel - 1) - 1) % stride > padding
        for size, kernel, stride, padding, dilation in zip(*axes, strict=True)
    )
