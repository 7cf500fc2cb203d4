"""et-passkit's plugin for Samsung's Exynos NPUs (ENN)."""

from __future__ import annotations

from typing import Any

from et_passkit import Context, PassSpec, Target, hookimpl


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        partitioners=["executorch.backends.samsung.partition.enn_partitioner.EnnPartitioner"],
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {"core.remove_redundant_ops": {"backend_chooses_layout": True}}


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "samsung.fuse_conv_activation",
            "et_passkit_samsung.fuse_conv_activation:FuseConvActivation",
            after=["core.remove_redundant_ops"],
            summary="Mark convolutions that ENN runs together with their relu or relu6",
            meaning="et_passkit_samsung.fuse_conv_activation:apply_activation",
        )
    ]
