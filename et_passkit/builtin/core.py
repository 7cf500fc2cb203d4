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


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [REMOVE_REDUNDANT_OPS, FOLD_BATCH_NORM]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [REMOVE_REDUNDANT_OPS, FOLD_BATCH_NORM]
