"""The ``core`` passes, which serve every target."""

from __future__ import annotations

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
    ]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [REMOVE_REDUNDANT_OPS, FOLD_BATCH_NORM]
