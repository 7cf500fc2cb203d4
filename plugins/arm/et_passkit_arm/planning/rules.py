"""Which rewrites pay on which chip. Nothing here imports torch."""

from __future__ import annotations

import pkgutil
from typing import Any

from et_passkit import Context, PassSpec, Preset
from et_passkit_arm.planning.board import Memory
from et_passkit_arm.planning.limits import MAX_KERNEL, MAX_STRIDE

FAMILIES = ("u55", "u65", "u85")
SEAMS = EDGE, TOSA = "edge", "tosa"
_TOSA = "et_passkit_arm.passes.tosa"
# Vela cannot stream an image in stripes through a reshape, so these cost SRAM.
_RESHAPING = ("transpose_inputs", "transpose_outputs", "pack_pixels")
_USUAL_CACHE = 384 * 1024  # That of the U65, whose feature maps lie in DRAM by default.
CLEANUPS: dict[str, dict[str, Any]] = {
    "core.remove_redundant_ops": {"backend_chooses_layout": True},
    "core.fold_batch_norm": {},
}
SPEED_FOLDS: dict[str, dict[str, Any]] = {
    "core.fold_pixel_scaling": {"pixels_at_once": 16},
    "core.fold_padding": {"max_stride": MAX_STRIDE, "grow_depthwise": True},
    "core.fold_space_to_depth": {
        "max_stride": MAX_STRIDE,
        "max_kernel": MAX_KERNEL,
        "keep_row_views": True,
    },
    "core.fold_channel_shuffle": {},
    "core.split_linear": {},
    "core.hoist_slices": {},
    "core.fold_layer_norm_affine": {},
}
FOR_SLOW_WEIGHTS: dict[str, dict[str, Any]] = {"core.share_weight_scales": {}}
WIDE_PASSES = [
    PassSpec(
        "arm.recompose_rms_norm",
        "et_passkit_arm.passes.pre_quant.recompose_rms_norm:RecomposeRmsNorm",
        summary="Turn a hand-written RMS norm into rms_norm, so that it is widened",
        default=False,
        after=["core.remove_redundant_ops", "core.expand_norms"],
        before=["arm.wide_layer_norm", "arm.pool_reductions"],
    ),
    PassSpec(
        "arm.wide_layer_norm",
        "et_passkit_arm.passes.pre_quant.wide_layer_norm:WideLayerNorm",
        summary="Bring a norm's rows to one size before squaring them, for 16 bits",
        default=False,
        after=["core.fold_layer_norm_affine", "core.hoist_slices", "arm.pool_reductions"],
        before=["arm.expand_layer_norm"],
        assumes_finite=True,
    ),
    PassSpec(
        "arm.wide_softmax",
        "et_passkit_arm.passes.pre_quant.wide_softmax:WideSoftmax",
        summary="Keep the ranges of a softmax's tables short, for 16 bits",
        default=False,
        after=["core.hoist_slices", "core.bound_masks", "arm.drop_empty_masks"],
        before=["arm.expand_softmax"],
        assumes_finite=True,
    ),
]
INT8 = Preset("int8", "The vendor's own 8-bit quantizer")
PRESETS = [
    Preset(
        "a16w8",
        "16-bit activations that keep their outliers, and 8-bit weights",
        passes=[spec.name for spec in WIDE_PASSES],
        options={"core.split_transposed_conv": {"when": [""]}},  # Vela refuses them in 16 bits.
    ),
    Preset("a8w4", "8-bit activations and 4-bit weights"),
]


def guards(is_vgf: bool) -> list[PassSpec]:
    at, cleanup = "et_passkit_arm.passes.pre_quant", ["core.remove_redundant_ops"]
    return [
        PassSpec(
            "arm.guard_accumulation",
            f"{at}.guard_accumulation:GuardAccumulation",
            summary="Add up an index_put's values where its indices may repeat",
            after=cleanup,
        ),
        PassSpec(
            "arm.guard_integer_mean",
            f"{at}.guard_integer_mean:GuardIntegerMean",
            summary="Cast integers to float before their mean",
            default=is_vgf,
            after=cleanup,
        ),
    ]


def speed_passes(chip: str | None, memory: Memory, on_by_default: bool) -> list[PassSpec]:
    family = next((family for family in FAMILIES if chip and family in chip), "")

    def rule(factory: str, summary: str, on: tuple[str, ...] = FAMILIES, **fields: Any) -> PassSpec:
        # With the chip unknown, only what wins on all of them runs.
        name, is_on = factory.partition(":")[0], family in on if family else on == FAMILIES
        return PassSpec(
            f"arm.{name}",
            f"et_passkit_arm.passes.pre_quant.{factory}",
            summary=summary,
            default=on_by_default and is_on and not (memory.is_scarce and name in _RESHAPING),
            tunable=True,
            **fields,
        )

    return [
        rule(
            "drop_empty_masks:DropEmptyMasks",
            "Drop an attention mask that hides nothing",
            before=["core.hoist_slices", "core.bound_masks", "arm.expand_softmax"],
        ),
        rule(
            "gather_patches:GatherPatches",
            "Replace a stride above 3 with a gather",
            assumes_finite=True,
            after=["core.fold_space_to_depth", "core.fold_layer_norm_affine"],
            before=["core.explicit_padding"],
        ),
        rule(
            "flatten_pixels:FlattenPixels",
            "Turn an image into tokens without a transpose",
            after=["arm.gather_patches"],
        ),
        rule(
            "split_depth_to_space:SplitDepthToSpace",
            "Write a depth-to-space in place",
            after=["core.fold_channel_shuffle"],
        ),
        rule(
            "pool_reductions:PoolReductions",
            "Run sums and means over pixels as a depthwise convolution",
            after=["core.fold_channel_shuffle", "core.expand_norms"],
            options={
                "pools_batches": family == "u85",
                # The largest of 4x4, 7x7, 16x16, 32x32 and 64x64 at which Vela's estimate gained
                # at every depth tried.
                "max_pixels": {"u65": 256, "u85": 1024}.get(family, 16),
            },
        ),
        rule(
            "lower_1d_pools:Lower1DPools",
            "Keep 1-D adaptive pools on the NPU",
            assumes_finite=True,
            after=["arm.pool_reductions"],
            before=["core.split_pools"],
        ),
        rule(
            "expand_layer_norm:ExpandLayerNorm",
            "Subtract a layer norm's mean once",
            after=["core.fold_layer_norm_affine", "core.hoist_slices", "arm.pool_reductions"],
            options={"squares_by_table": family in ("u55", "u65")},
        ),
        rule(
            "expand_softmax:ExpandSoftmax",
            "Take a softmax's maximum with a pool",
            assumes_finite=True,  # Attention gives zeros, not NaN, for a row of minus infinity.
            after=["core.hoist_slices", "core.bound_masks"],
        ),
        rule(
            "transpose_inputs:TransposeInputs",
            "Interleave the planes of an input image with a one-hot convolution",
            assumes_finite=True,
            on=("u55", "u85"),
            after=["core.fold_space_to_depth", "core.fold_pixel_scaling"],
            before=["arm.gather_patches", "arm.pack_pixels"],
            unless=["arm.channels_last_io"],
        ),
        rule(
            "transpose_outputs:TransposeOutputs",
            "Separate the planes of an output image with one-hot convolutions",
            assumes_finite=True,
            on=("u55", "u65"),  # The U85 fuses this transpose into a convolution.
            after=["arm.split_depth_to_space"],
            unless=["arm.channels_last_io"],
        ),
        rule(
            "pack_pixels:PackPixels",
            "Convolve pairs of pixels where an image has few channels",
            assumes_finite=True,
            options={
                "chains_elementwise": family in ("u85", ""),
                "cache_bytes": memory.cache_bytes if family else _USUAL_CACHE,
            },
            takes={"cache_bytes": int | None},
            after=[
                "core.fold_batch_norm",
                "core.fold_pixel_scaling",
                "core.fold_space_to_depth",
                "arm.pool_reductions",
                "arm.split_depth_to_space",
            ],
        ),
    ]


def _in_backend(name: str, factory: Any, summary: str, is_on: bool, **fields: Any) -> PassSpec:
    """For the backend's last graph. It is kept only where Vela's estimate of the whole falls."""
    return PassSpec(
        f"arm.{name}", factory, summary=summary, default=is_on, tunable=True, seam=TOSA, **fields
    )


def tosa_passes(context: Context) -> list[PassSpec]:
    """In the order in which they run."""

    def respelling(kind: str) -> Any:
        return lambda: pkgutil.resolve_name(f"{_TOSA}.spellings:{kind}")(
            pkgutil.resolve_name(f"{_TOSA}.estimator:Estimator")(context)
        )

    exact: dict[str, tuple[Any, str]] = {
        "pad_in_window": (
            f"{_TOSA}.pad_in_window:PadInWindow",
            "Let a convolution or a pool pad each side by its own amount",
        ),
        "prune_channels": (
            f"{_TOSA}.prune_channels:PruneChannels",
            "Drop channels that are constant for every input, or that no weight reads",
        ),
    }
    by_vela = {
        "fit_kernels": (
            respelling("FitKernels"),
            "Drop a kernel's outer zeros, or add some in place of a crop",
        ),
        "fill_depthwise": (
            respelling("FillDepthwise"),
            "Run a depthwise convolution of few channels as a dense one",
        ),
        "pack_columns": (
            respelling("PackColumns"),
            "Convolve neighbouring pixels as the channels of one",
        ),
    }
    if context.chip is None or _is_ethos_u(context):
        exact |= by_vela
    specs: list[PassSpec] = []
    for name, (factory, summary) in exact.items():
        earlier = [spec.name for spec in specs]
        specs.append(_in_backend(name, factory, summary, _is_ethos_u(context), after=earlier))
    interleave_inputs = _in_backend(
        "interleave_inputs",
        f"{_TOSA}.interleave_inputs:InterleaveInputs",
        "Interleave the planes of an input image that was padded first",
        _is_ethos_u(context),
        after=[spec.name for spec in specs],
        unless=["arm.channels_last_io"],
    )
    return [*specs, interleave_inputs]


def cut_transposes(context: Context) -> PassSpec:
    return _in_backend(
        "cut_transposes",
        f"{_TOSA}.cut_transposes:CutTransposes",
        "Put the backend's transposes where they move the fewest bytes",
        _is_ethos_u(context),
    )


def _is_ethos_u(context: Context) -> bool:
    return any(family in (context.chip or "") for family in FAMILIES)
