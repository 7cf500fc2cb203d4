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
    scopes=["program"],
    emits=[f"quantized_decomposed.embedding_{width}.default" for width in ("byte", "4bit")],
)
FUSE_ATTENTION = PassSpec(
    "xnnpack.fuse_attention",
    "et_passkit.builtin.xnnpack.fuse_attention:FuseAttention",
    summary="Write a decoder's cache in place, and attend to the slots in use",
    before=["core.functionalize_views", "core.bound_masks", "core.remove_redundant_ops"],
    assumes_finite=True,
    takes_quantized=True,
)
SPLIT_PROJECTIONS = PassSpec(
    "xnnpack.split_projections",
    "et_passkit.builtin.xnnpack.split_projections:SplitProjections",
    summary="Give each part of a linear layer that is split a layer of its own",
    after=["core.respell_operators", "core.remove_redundant_ops", "core.split_linear"],
)
HOIST_LAST_TOKEN = PassSpec(
    "xnnpack.hoist_last_token",
    "et_passkit.builtin.xnnpack.hoist_last_token:HoistLastToken",
    summary="Compute the logits of a prompt's last token alone",
    after=["core.remove_redundant_ops"],
)
STORE_WEIGHTS = PassSpec(
    "xnnpack.store_weights",
    "et_passkit.builtin.xnnpack.store_weights:StoreWeights",
    summary="Store in float the weights of a model that torchao has quantized alone",
    takes_quantized=True,
)
CENTER_FEATURES = PassSpec(
    "xnnpack.center_features",
    "et_passkit.builtin.xnnpack.center_features:CenterFeatures",
    summary="Take what is always large out of a token before it is rounded, and into the bias",
    default=False,
    calibrated="float",
    assumes_finite=True,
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


def _for_floats(name: str, summary: str, *after: str, **fields: Any) -> PassSpec:
    factory = f"{__name__}.{name}:{name.title().replace('_', '')}"
    after = ("core.remove_redundant_ops", *(f"xnnpack.{earlier}" for earlier in after))
    return PassSpec(
        f"xnnpack.{name}", factory, summary=summary, after=after, scopes=["program"], **fields
    )


FOR_FLOATS = [
    _for_floats(
        "rotate_features",
        "Write the swap of rotary positions as a linear layer",
        emits=["aten.linear.default"],
        assumes_finite=True,  # The other features are multiplied by zero.
    ),
    _for_floats("average_rows", "Take the means of a norm inside the delegate"),
    _for_floats("expand_powers", "Write a square or a cube as products"),
    _for_floats(
        "infer_sizes", "Write a dynamic reshape or a squeeze as XNNPACK takes it", "rotate_features"
    ),
    _for_floats("merge_transposes", "Do a run of views and transposes in one", "infer_sizes"),
]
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
        has_dynamic_shapes=True,
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {
        # XNNPACK folds batch norm itself, but crashes on a grouped transposed convolution.
        "core.fold_batch_norm": {},
        "core.contiguous_inside": {"spares": _CHANNELS_LAST, "delegates_copies": True},
        # XNNPACK resizes by the ratio of the sizes, not by the factor that was given.
        "core.split_resizes": {"when": ["linear 2d inexact !aligned"]},
        "core.respell_operators": {"when": ["prelu !4d", "addmm"]},
        # These gain in benchmarks/xnnpack_folds.py. core.fold_padding does not.
        # core.fold_pixel_scaling makes weights smaller than this quantizer's least step allows.
        "core.fold_space_to_depth": {},
        "core.fold_channel_shuffle": {},
        "core.split_linear": {},
        "core.hoist_slices": {},
    }


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    softmax = replace(GUARD_SOFTMAX, after=["core.bound_masks", "core.remove_redundant_ops"])
    decoders = FUSE_ATTENTION, STORE_WEIGHTS, SPLIT_PROJECTIONS, HOIST_LAST_TOKEN
    return [*decoders, softmax, CENTER_FEATURES]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        *(FUSE_EMBEDDING, GUARD_SOFTMAX, SPLIT_DYNAMIC_SCALES, *FOR_FLOATS),
        *(GUARD_MOVEMENTS, SPLIT_DEQUANTIZE, GUARD_COPIES),
    ]


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    def preset(name: str, summary: str, **fields: Any) -> Preset:
        factory = f"{__name__}.presets:{name.replace('-', '_')}"
        return Preset(name, summary, quantizer=factory, **fields)

    dynamic = {"passes": [CENTER_FEATURES.name]}
    masks = {"core.bound_masks": {"expands_attention": False}}
    return [
        preset("int8", VENDORS_INT8.summary, passes=list(masks), options=masks),
        preset("dynamic-w8", "8-bit weights; activations are scaled on each call", **dynamic),
        preset(
            "dynamic-w4", "4-bit weights in groups; activations are scaled on each call", **dynamic
        ),
        preset("embedding", "8-bit embedding tables, and nothing else"),
        RUNTIME,
    ]
