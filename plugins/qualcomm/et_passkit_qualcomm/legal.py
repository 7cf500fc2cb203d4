"""Which layers the backend refuses or HTP gets wrong, as found on the emulator. No torch here."""

from __future__ import annotations

from typing import Any

_WRONG_POOLS = [
    "average tiling padded",
    "average 2d even_tiles !global",
    "average overhanging",
    "uneven",
    "max dilated",
    "max adaptive 3d",
]
_REFUSED_POOLS = ["average adaptive 1d", "max 1d !of_an_input", "divisor"]
_REFUSED_POOLS += ["average unbatched", "adaptive unbatched"]
_RESIZES = ["1d", "3d", "nearest fractional", "nearest_exact", "antialiased", "inexact !aligned"]

PASSES: dict[str, dict[str, Any]] = {
    "core.bound_masks": {},
    "core.cache_as_ports": {},
    "core.unroll_recurrent": {},
    "core.fold_pixel_scaling": {},
    "core.store_constants": {},
    "core.explicit_padding": {"when": ["asymmetric", "named !2d"]},
    "core.split_transposed_conv": {"when": ["3d grouped", "3d lopsided", "2d depthwise strided"]},
    "core.flatten_conv3d": {"when": ["dilated_depth", "depthwise"]},
    "core.slice_padding": {"when": ["!reflect", "cropping", "unbatched"]},
    "core.split_pools": {"when": _WRONG_POOLS + _REFUSED_POOLS},
    "core.split_resizes": {"when": _RESIZES},
    "core.expand_norms": {"when": ["tracked", "instance_norm 3d"]},
    "core.select_median": {"has_topk": True},
    "core.respell_operators": {
        "when": [
            "round",
            "stack",
            "bitwise_not",
            "softplus",
            "mish",
            "addcmul",
            "repeat_interleave",
        ]
    },
}
