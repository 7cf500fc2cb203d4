"""et-passkit's plugin for Qualcomm's HTP (QNN)."""

from __future__ import annotations

from typing import Any

from et_passkit import Context, PassSpec, Target, hookimpl

RECOMPOSE_PIXEL_UNSHUFFLE = PassSpec(
    "qualcomm.recompose_pixel_unshuffle",
    "et_passkit_qualcomm.recompose_pixel_unshuffle:RecomposePixelUnshuffle",
    after=["core.remove_redundant_ops"],
    summary="Turn a spelled-out space-to-depth back into pixel_unshuffle",
    emits=["aten.pixel_unshuffle.default"],
)


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        partitioners=["executorch.backends.qualcomm.partition.qnn_partitioner.QnnPartitioner"],
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {"core.remove_redundant_ops": {"backend_chooses_layout": True}}


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [RECOMPOSE_PIXEL_UNSHUFFLE]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [RECOMPOSE_PIXEL_UNSHUFFLE]
