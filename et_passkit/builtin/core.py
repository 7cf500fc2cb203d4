"""The ``core`` passes, which serve every target."""

from __future__ import annotations

from typing import Any

from et_passkit import Context, PassSpec, hookimpl

REMOVE_REDUNDANT_OPS = PassSpec(
    "core.remove_redundant_ops",
    "et_passkit.passes.remove_redundant_ops:RemoveRedundantOps",
    summary="Drop copies that change nothing",
    options={"backend_chooses_layout": False},
)
FOLD_BATCH_NORM = PassSpec(
    "core.fold_batch_norm",
    "et_passkit.passes.fold_batch_norm:FoldBatchNorm",
    after=[REMOVE_REDUNDANT_OPS.name],
    summary="Fold batch norm into the convolution or linear layer before it",
    default=False,
)
FOLD_PADDING = PassSpec(
    "core.fold_padding",
    "et_passkit.passes.fold_padding:FoldPadding",
    after=[REMOVE_REDUNDANT_OPS.name],
    summary="Fold zero padding into the convolution after it",
    default=False,
    options={"max_stride": None, "grow_depthwise": False},
    assumes_finite=True,  # A kernel that has grown multiplies a neighbour by zero.
    tunable=True,
)
FOLD_SPACE_TO_DEPTH = PassSpec(
    "core.fold_space_to_depth",
    "et_passkit.passes.fold_space_to_depth:FoldSpaceToDepth",
    after=[FOLD_PADDING.name, REMOVE_REDUNDANT_OPS.name],
    summary="Fold a space-to-depth into the convolution after it",
    default=False,
    options={"max_stride": None, "max_kernel": None, "keep_row_views": False},
    tunable=True,
)
FOLD_CHANNEL_SHUFFLE = PassSpec(
    "core.fold_channel_shuffle",
    "et_passkit.passes.fold_channel_shuffle:FoldChannelShuffle",
    after=[REMOVE_REDUNDANT_OPS.name],
    summary="Fold channel shuffles into the weights around them",
    default=False,
    tunable=True,
)
SPLIT_LINEAR = PassSpec(
    "core.split_linear",
    "et_passkit.passes.split_linear:SplitLinear",
    after=[REMOVE_REDUNDANT_OPS.name],
    summary="Give query, key and value a linear layer each",
    default=False,
    tunable=True,
)
HOIST_SLICES = PassSpec(
    "core.hoist_slices",
    "et_passkit.passes.hoist_slices:HoistSlices",
    after=[SPLIT_LINEAR.name, REMOVE_REDUNDANT_OPS.name],
    summary="Compute only the rows that a later slice keeps",
    default=False,
    tunable=True,
)
FOLD_LAYER_NORM_AFFINE = PassSpec(
    "core.fold_layer_norm_affine",
    "et_passkit.passes.fold_layer_norm_affine:FoldLayerNormAffine",
    after=[HOIST_SLICES.name, REMOVE_REDUNDANT_OPS.name],
    summary="Fold a layer norm's scale and shift into the layers after it",
    default=False,
    tunable=True,
)
SHARE_WEIGHT_SCALES = PassSpec(
    "core.share_weight_scales",
    "et_passkit.quantization.sharing:ShareWeightScales",
    summary="Give a weight that the chip waits for one scale, where calibration shows no harm",
    default=False,
    options={"max_rows": 256},
)

_MASK_LEAK = 1e-3  # The share of attention's weight that hidden scores may take.


def _legalising(name: str, summary: str, *after: str, **fields: Any) -> PassSpec:
    """The pass ``core.some_name`` is ``SomeName`` in ``passes/some_name.py``. Plugins opt in."""
    return PassSpec(
        f"core.{name}",
        f"et_passkit.passes.{name}:{name.title().replace('_', '')}",
        after=[REMOVE_REDUNDANT_OPS.name, *after],
        summary=summary,
        default=False,
        **fields,
    )


_EVERY_LAYER = {"when": [""]}
LEGALISING = [
    _legalising(
        "bound_masks",
        "Keep an attention mask from setting the scale of the scores",
        "core.store_constants",
        HOIST_SLICES.name,  # It would rebuild a marked node without its mark.
        options={"leak": _MASK_LEAK},
        approximates=_MASK_LEAK,
    ),
    _legalising("unroll_recurrent", "Write an LSTM, GRU or RNN as linear layers and gates"),
    _legalising(
        "explicit_padding",
        "Give a convolution's padding in numbers, or as a pad before it",
        FOLD_PADDING.name,
        options=_EVERY_LAYER | {"max_stride": None},
    ),
    _legalising(
        "split_transposed_conv",
        "Write a transposed convolution as ordinary ones, interleaved",
        FOLD_BATCH_NORM.name,
        FOLD_PADDING.name,
        options=_EVERY_LAYER,
        assumes_finite=True,  # A phase with fewer taps multiplies a neighbour by zero.
    ),
    _legalising(
        "flatten_conv3d",
        "Write a 3-D convolution as a 2-D one over its planes",
        "core.explicit_padding",
        "core.split_transposed_conv",
        options=_EVERY_LAYER,
    ),
    _legalising(
        "slice_padding",
        "Write reflected, replicated and circular padding as slices",
        options=_EVERY_LAYER,
    ),
    _legalising(
        "split_pools",
        "Write a pool as one step along each axis",
        FOLD_PADDING.name,
        options=_EVERY_LAYER | dict.fromkeys(("max_stride", "max_kernel", "max_taps")),
        assumes_finite=True,  # A matrix multiplies what lies outside a window by zero.
    ),
    _legalising(
        "split_resizes",
        "Write a resize as one step along each axis",
        FOLD_PADDING.name,
        options=_EVERY_LAYER,
        assumes_finite=True,
    ),
    _legalising(
        "expand_norms",
        "Write instance and L2 norms as sums, products and rsqrt",
        options=_EVERY_LAYER,
        assumes_finite=True,
    ),
    _legalising(
        "respell_operators",
        "Write an operator that the backend lacks with others that it has",
        options=_EVERY_LAYER,
    ),
    _legalising(
        "select_median",
        "Take a median with topk, or with a sorting network",
        options={"has_topk": False},
        assumes_finite=True,
    ),
    _legalising(
        "store_constants",
        "Store the planes that the graph builds from numbers alone",
        "core.unroll_recurrent",
        before=[SPLIT_LINEAR.name],
        options=_EVERY_LAYER,
    ),
]


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [
        REMOVE_REDUNDANT_OPS,
        FOLD_BATCH_NORM,
        FOLD_PADDING,
        FOLD_SPACE_TO_DEPTH,
        FOLD_CHANNEL_SHUFFLE,
        SPLIT_LINEAR,
        HOIST_SLICES,
        FOLD_LAYER_NORM_AFFINE,
        SHARE_WEIGHT_SCALES,
        *LEGALISING,
    ]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [REMOVE_REDUNDANT_OPS, FOLD_BATCH_NORM]
