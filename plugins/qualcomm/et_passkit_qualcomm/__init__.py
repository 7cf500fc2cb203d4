"""et-passkit's plugin for Qualcomm's HTP (QNN)."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import Any

from et_passkit import Context, Option, Part, PassSpec, Preset, Target, hookimpl
from et_passkit_qualcomm import legal

_CHIPS = (
    "qcm6490 qcs9100 sa8255 sa8295 sa8540 sa8797 sar2230p sc8380xp sc8480xp sm7675 sm8350 sm8450 "
    "sm8475 sm8550 sm8635 sm8650 sm8750 sm8845 sm8850 ssg2115p ssg2125p sw6100 sxr1230p sxr2230p "
    "sxr2330p"
).split()


def _pass(module: str, summary: str, *after: PassSpec | str, **fields: Any) -> PassSpec:
    """``qualcomm.some_name`` is ``SomeName`` in ``some_name.py``, by default in ``pre_quant/``."""
    folder, _, name = module.rpartition(".")
    earlier = (item if isinstance(item, str) else item.name for item in after)
    return PassSpec(
        f"qualcomm.{name}",
        f"{__name__}.passes.{folder or 'pre_quant'}.{name}:{name.title().replace('_', '')}",
        after=["core.remove_redundant_ops", "core.fold_batch_norm", *earlier],
        summary=summary,
        **fields,
    )


PIXEL_UNSHUFFLE = _pass(
    "both_stages.recompose_pixel_unshuffle",
    "Turn a spelled-out space-to-depth back into pixel_unshuffle",
    emits=["aten.pixel_unshuffle.default"],
)
SPACE_TO_DEPTH = _pass(
    "recompose_space_to_depth",
    "Use pixel_unshuffle for space-to-depth in any other spelling or channel order",
    PIXEL_UNSHUFFLE,
)
DEPTH_TO_SPACE = _pass(
    "both_stages.recompose_depth_to_space",
    "Use pixel_shuffle for depth-to-space in any spelling or channel order",
    emits=["aten.pixel_shuffle.default"],
)
CHANNEL_SHUFFLE = _pass(
    "recompose_channel_shuffle",
    "Turn a spelled-out channel shuffle back into channel_shuffle",
    SPACE_TO_DEPTH,
    DEPTH_TO_SPACE,
    tunable=True,
)
PERMUTE_RANK = _pass(
    "both_stages.lower_permute_rank",
    "Do the remaining permutations of rank 6 and above within HTP's rank 5",
    PIXEL_UNSHUFFLE,
    SPACE_TO_DEPTH,
    DEPTH_TO_SPACE,
    CHANNEL_SHUFFLE,
)
GELU = _pass("recompose_gelu", "Turn a hand-written erf GELU into gelu")
LAYER_NORM = _pass("recompose_layer_norm", "Turn a hand-written layer norm into layer_norm")
RMS_NORM = _pass(
    "edge.respell_rms_norm",
    "Write a float RMS norm in the one form that the backend recomposes",
    scopes=["program"],
)
GUARD_RMS_NORM = _pass(
    "both_stages.guard_rms_norm", "Hide what the backend would mistake for an RMS norm", LAYER_NORM
)
GUARD_CASTS = _pass(
    "guard_casts",
    "Keep the rounding of a cast that the backend would fuse away",
    assumes_finite=True,
)
GUARD_HADAMARD = _pass(
    "guard_hadamard",
    "Hide small weights that the backend would mistake for a Hadamard matrix",
    SPACE_TO_DEPTH,
    DEPTH_TO_SPACE,
)
GUARD_MAX_POOL = _pass(
    "both_stages.guard_max_pool",
    "Restate the max pools that the backend gets wrong",
    "core.split_pools",
)
GUARD_FLAT_PLANES = _pass(
    "guard_flat_planes",
    "Tie a constant of one value in a cat to its neighbour, so that HTP keeps it",
    "core.store_constants",
    assumes_finite=True,
)
GUARD_INDEX_PUT = _pass("guard_index_put", "Keep the old values of an index_put within its scale")
GUARD_PRELU = _pass(
    "guard_prelu", "Spell out a PReLU whose slopes HTP would misplace", assumes_finite=True
)
GUARD_CLAMP = _pass("guard_clamp", "Keep the limit of a clamp whose range leaves out zero")
GUARD_JOINED_CLAMP = _pass(
    "guard_joined_clamp",
    "Keep the limits of a clamp whose scale a cat widens",
    *(GUARD_CLAMP, "core.respell_operators", "core.functionalize_views"),
)
GUARD_PAD = _pass("guard_pad", "Restate a padding that crops, or whose fill HTP would clip")
GUARD_CUMSUM = _pass("guard_cumsum", "Write a running sum as a linear layer", assumes_finite=True)
GUARD_INTEGER_CASTS = _pass(
    "edge.guard_integer_casts",
    "Give integers that become quantized floats a scale of one first",
    scopes=["program"],
)
GUARD_TANH = _pass("guard_tanh", "Keep HTP from fusing a 16-bit tanh into a product", default=False)
_WIDE = [GUARD_TANH.name]
PRESETS = [
    Preset("int8", "The vendor's own 8-bit quantizer"),
    Preset("a16w8", "16-bit activations that keep their outliers, and 8-bit weights", passes=_WIDE),
    Preset("a16w8e8", "As a16w8, with embedding tables in 8 bits too", passes=_WIDE),
    Preset("a16w4", "16-bit activations and 4-bit weights", passes=_WIDE),
    Preset("a8w4", "8-bit activations and 4-bit weights"),
    Preset("w8", "8-bit weights in linear layers; all else is in half precision"),
    Preset("fp16", "Half precision, in which HTP runs a float model", quantizes=False),
]
_MODES = (
    "burst sustained_high_performance high_performance balanced low_balanced high_power_saver "
    "power_saver low_power_saver default"
)
_LEVELS = ("0", "1", "2", "3")
OPTIONS = [
    Option("performance_mode", "The HTP's clocks; by default burst", choices=_MODES.split()),
    Option("dlbc", "Compress what goes to and from DDR", kind=bool),
    Option("shared_buffer", "The application gives its buffers in shared memory", kind=bool),
    Option("online_prepare", "Compile on the device, when the program is loaded", kind=bool),
    Option(
        "profile_level",
        "From 0, for none, to 3, for a trace of each operator",
        kind=int,
        choices=_LEVELS,
    ),
    Option("weight_sharing", "Store once what methods share; by default on", kind=bool),
    Option("skip_operators", "Leave these to the CPU, as in aten.add.Tensor", kind=list),
]


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        chips=_CHIPS,
        partitioners=["executorch.backends.qualcomm.partition.qnn_partitioner.QnnPartitioner"],
        chip_of="et_passkit_qualcomm.toolchain.compile_specs:chip_of",
        toolchain="et_passkit_qualcomm.toolchain.htp:Htp",
        missing=_missing,
        wide_preset="a16w8",
        seams=["edge"],
        options=OPTIONS,
    )


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    at = f"{__name__}.toolchain"
    return [
        *PRESETS,
        Part("simulator", "emulator", f"{at}.htp:Emulator", "The HTP's x86 emulator"),
        Part("cost_model", "ddr", f"{at}.traffic:Traffic", "The compiler's DDR bytes"),
    ]


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {
        "core.remove_redundant_ops": {"backend_chooses_layout": True},
        # The backend's own fold crashes on a bias that is computed from weights.
        "core.fold_batch_norm": {},
        # The backend reads and writes a channels-last tensor as if it were row-major.
        "core.contiguous_inside": {},
        **legal.PASSES,
    }


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [
        *(PIXEL_UNSHUFFLE, SPACE_TO_DEPTH, DEPTH_TO_SPACE, CHANNEL_SHUFFLE, PERMUTE_RANK),
        *(GELU, LAYER_NORM, GUARD_RMS_NORM, GUARD_CASTS, GUARD_HADAMARD, GUARD_MAX_POOL),
        *(GUARD_FLAT_PLANES, GUARD_INDEX_PUT, GUARD_PRELU, GUARD_CLAMP, GUARD_PAD, GUARD_CUMSUM),
        *(GUARD_JOINED_CLAMP, GUARD_TANH),
    ]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        *(PIXEL_UNSHUFFLE, DEPTH_TO_SPACE, PERMUTE_RANK, RMS_NORM),
        *(GUARD_RMS_NORM, GUARD_MAX_POOL, GUARD_INTEGER_CASTS),
    ]


def _missing() -> str | None:
    """Without QNN_SDK_ROOT, ExecuTorch's backend would download an SDK. It must not get there."""
    advice = (
        "Set QNN_SDK_ROOT to a Qualcomm AI Engine Direct SDK, and add its lib/x86_64-linux-clang "
        "to LD_LIBRARY_PATH before Python starts. The README of et-passkit-qualcomm shows how to "
        "get the libraries from the onnxruntime-qnn wheel. plan('qualcomm') needs no SDK."
    )
    root = os.environ.get("QNN_SDK_ROOT")
    if not root:
        return f"there is no QNN SDK. {advice}"
    if not any(Path(root).glob("lib/*/*QnnHtp.*")):
        return f"QNN_SDK_ROOT is {root}, which has no lib/<platform>/libQnnHtp.so. {advice}"
    # Asking for the module itself would import its parents.
    executorch = importlib.util.find_spec("executorch")
    folders = (executorch and executorch.submodule_search_locations) or ()
    if not any(any(Path(f).glob("backends/qualcomm/python/PyQnnManager*")) for f in folders):
        return "this build of ExecuTorch has no QNN backend. Its wheel for x86-64 Linux has one."
    return None
