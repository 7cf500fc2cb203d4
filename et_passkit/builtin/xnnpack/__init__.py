"""The ``xnnpack`` target: ExecuTorch's CPU backend, which every installation has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit import Context, Part, PassSpec, Preset, Target, hookimpl
from et_passkit.contracts.parts import RUNTIME, VENDORS_INT8

FUSE_EMBEDDING = PassSpec(
    "xnnpack.fuse_embedding",
    "et_passkit.builtin.xnnpack.fuse_embedding:FuseEmbedding",
    summary="Read rows of a quantized embedding table without dequantizing it",
    default=False,
    scopes=["program"],
    emits=["quantized_decomposed.embedding_byte.default"],
)
GUARD_SOFTMAX = PassSpec(
    "xnnpack.guard_softmax",
    "et_passkit.builtin.xnnpack.guard_softmax:GuardSoftmax",
    summary="Take a softmax along an image's width on its rows",
    after=["core.contiguous_inside", "core.remove_redundant_ops"],
    scopes=["program"],
)
SPLIT_DYNAMIC_SCALES = PassSpec(
    "xnnpack.split_dynamic_scales",
    "et_passkit.builtin.xnnpack.split_dynamic_scales:SplitDynamicScales",
    summary="Quantize an image for each layer alone, under a dynamic preset",
    scopes=["program"],
)
GUARD_MOVEMENTS = PassSpec(
    "xnnpack.guard_movements",
    "et_passkit.builtin.xnnpack.guard_movements:GuardMovements",
    summary="Change a scale after a reshape, a slice or a padding, and not in it",
    after=["core.contiguous_inside", "core.remove_redundant_ops"],
    scopes=["program"],
)
SPLIT_DEQUANTIZE = PassSpec(
    "xnnpack.split_dequantize",
    "et_passkit.builtin.xnnpack.split_dequantize:SplitDequantize",
    summary="Dequantize an image for each reader alone",
    scopes=["delegate"],
)
GUARD_COPIES = PassSpec(
    "xnnpack.guard_copies",
    "et_passkit.builtin.xnnpack.guard_copies:GuardCopies",
    summary="Compute the copy of a result that is also returned itself",
    after=["core.remove_redundant_ops"],
    scopes=["delegate"],
)
_CHANNELS_LAST = "convolution avg_pool2d max_pool2d pad quantize dequantize pointwise".split()


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        partitioners=[
            "executorch.backends.xnnpack.partition.xnnpack_partitioner.XnnpackPartitioner"
        ],
        toolchain="et_passkit.builtin.xnnpack.toolchain:Xnnpack",
        wide_preset="float",
        seams=["edge"],
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {
        # XNNPACK folds batch norm itself, but crashes on a grouped transposed convolution.
        "core.fold_batch_norm": {},
        "core.contiguous_inside": {"spares": _CHANNELS_LAST, "delegates_copies": True},
        # XNNPACK resizes by the ratio of the sizes, not by the factor that was given.
        "core.split_resizes": {"when": ["linear 2d inexact !aligned"]},
        "core.respell_operators": {"when": ["prelu !4d"]},
        # These gain in benchmarks/xnnpack_folds.py. core.fold_padding does not.
        # core.fold_pixel_scaling makes weights smaller than this quantizer's least step allows.
        "core.fold_space_to_depth": {},
        "core.fold_channel_shuffle": {},
        "core.split_linear": {},
        "core.hoist_slices": {},
    }


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [replace(GUARD_SOFTMAX, after=["core.bound_masks", "core.remove_redundant_ops"])]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        *(FUSE_EMBEDDING, GUARD_SOFTMAX, SPLIT_DYNAMIC_SCALES),
        *(GUARD_MOVEMENTS, SPLIT_DEQUANTIZE, GUARD_COPIES),
    ]


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    def preset(name: str, summary: str, **fields: Any) -> Preset:
        factory = f"{__name__}.presets:{name.replace('-', '_')}"
        return Preset(name, summary, quantizer=factory, **fields)

    masks = {"core.bound_masks": {"expands_attention": False}}
    return [
        preset("int8", VENDORS_INT8.summary, passes=list(masks), options=masks),
        preset("dynamic-w8", "8-bit weights; activations are scaled on each call"),
        preset("dynamic-w4", "4-bit weights; activations are scaled on each call"),
        preset(
            "embedding", "8-bit embedding tables, and nothing else", passes=[FUSE_EMBEDDING.name]
        ),
        RUNTIME,
    ]
