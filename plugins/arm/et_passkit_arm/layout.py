"""``arm.annotate_channels_last``: TOSA's layout rules. Backends read orders through `RULES`."""

from __future__ import annotations

import functools

from torch.fx import Node

from et_passkit.engine import Convolution, op_name
from et_passkit.layout import CHANNELS_LAST, AssignLayout, LayoutRules, Pins, stored_meaning

_DEPTHWISE_WEIGHT = (2, 3, 0, 1)
_IMAGE = {"input": CHANNELS_LAST, "output": CHANNELS_LAST}
_POOLS_AND_RESIZES = frozenset(
    "avg_pool2d adaptive_avg_pool2d max_pool2d max_pool2d_with_indices adaptive_max_pool2d "
    "upsample_nearest2d upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa".split()
)


def _pins(node: Node) -> Pins | None:
    if op_name(node) == "convolution":
        conv = Convolution.at(node)
        return _IMAGE | {
            "weight": _DEPTHWISE_WEIGHT if conv and conv.is_depthwise else CHANNELS_LAST
        }
    return _IMAGE if op_name(node) in _POOLS_AND_RESIZES else None


RULES = LayoutRules("tosa_dim_order", preferred={4: CHANNELS_LAST}, pins=_pins)
annotate_channels_last = functools.partial(AssignLayout, RULES)
meaning = functools.partial(stored_meaning, RULES)
