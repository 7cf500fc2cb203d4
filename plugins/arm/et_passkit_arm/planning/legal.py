"""Which layers each chip refuses or gets wrong. Nothing here imports torch.

The limits are those of ExecuTorch's ``backends/arm/operator_support``. What its quantizer leaves
without scales also stays on the CPU.
"""

from __future__ import annotations

from typing import Any

from et_passkit_arm.planning.limits import MAX_KERNEL, MAX_STRIDE, MAX_WINDOW

_POOLS = ["1d average", "3d", "max adaptive", "max dilated strided", "max 1d"]
_POOLS += ["average unbatched", "average adaptive uneven", "divisor"]
_POOLS_ON_U55 = ["long_stride", "long_kernel", "average batched", "average wide_edges"]
_OPERATORS = ["log2", "log_sigmoid", "square", "trunc", "round", "addmm", "mish"]
_OPERATORS += ["clamp_min", "clamp_max", "clip", "expand_as", "reshape_as", "narrow"]
_OPERATORS += ["mT", "swapaxes", "swapdims", "max", "min", "addcmul", "relu6", "repeat_interleave"]
_TRANSPOSED = ["1d", "3d", "grouped", "dilated", "overcropped"]
_RESIZES = ["1d", "3d", "nearest_exact", "cubic", "antialiased", "inexact !aligned"]
_RESIZES_ON_U55 = ["linear", "nearest batched", "nearest !by_2_4_8"]


def passes(is_u55: bool) -> dict[str, dict[str, Any]]:
    """ExecuTorch holds the U65 to the U55's limits."""
    stride = {"max_stride": MAX_STRIDE}
    return {
        "core.bound_masks": {},
        "core.cache_as_ports": {},
        "core.explicit_padding": {
            "when": ["asymmetric", "named 1d", *["long_stride"] * is_u55],
            **(stride if is_u55 else {}),
        },
        "core.split_pools": {
            "when": _POOLS + _POOLS_ON_U55 * is_u55,
            "max_kernel": MAX_WINDOW,
            "max_taps": MAX_KERNEL,
            **stride,
        },
        "core.split_resizes": {"when": _RESIZES + _RESIZES_ON_U55 * is_u55},
        "core.split_transposed_conv": {"when": _TRANSPOSED + ["!by_1_or_2"] * is_u55},
        **({"core.flatten_conv3d": {"when": ["wide"]}} if is_u55 else {}),
        "core.expand_norms": {"when": ["!bare"]},
        "core.select_median": {},
        "core.unroll_recurrent": {"when": ["cell"]},  # The backend unrolls whole layers itself.
        "core.store_constants": {"when": ["integers", "assigned"]},
        "core.respell_operators": {
            "when": [*_OPERATORS, "threshold !jumping" if is_u55 else "threshold"]
        },
    }
