"""The ``xnnpack`` target: ExecuTorch's CPU backend, which every installation has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit import Context, Part, PassSpec, Preset, Target, hookimpl
from et_passkit.contracts.parts import RUNTIME, VENDORS_INT8

_CLEANUP = "core.remove_redundant_ops"
FUSE_EMBEDDING = PassSpec(
    "xnnpack.fuse_embedding",
    "et_passkit.builtin.xnnpack.passes.fuse_embedding:FuseEmbedding",
    summary="Read rows of a quantized embedding table without dequantizing it",
    scopes=["program"],
    emits=[f"quantized_decomposed.embedding_{width}.default" for width in ("byte", "4bit")],
)
FUSE_ATTENTION = PassSpec(
    "xnnpack.fuse_attention",
    "et_passkit.builtin.xnnpack.passes.fuse_attention:FuseAttention",
    summary="Write a decoder's cache in place, and attend to the slots in use",
    before=["core.functionalize_views", "core.bound_masks", "core.remove_redundant_ops"],
    assumes_finite=True,
    takes_quantized=True,
)
SPLIT_PROJECTIONS = PassSpec(
    "xnnpack.split_projections",
    "et_passkit.builtin.xnnpack.passes.split_projections:SplitProjections",
    summary="Give each part of a linear layer that is split a layer of its own",
    after=["core.respell_operators", "core.remove_redundant_ops", "core.split_linear"],
)
HOIST_LAST_TOKEN = PassSpec(
    "xnnpack.hoist_last_token",
    "et_passkit.builtin.xnnpack.passes.hoist_last_token:HoistLastToken",
    summary="Compute the logits of a prompt's last token alone",
    after=["core.remove_redundant_ops"],
)
STORE_WEIGHTS = PassSpec(
    "xnnpack.store_weights",
    "et_passkit.builtin.xnnpack.passes.store_weights:StoreWeights",
    summary="Store in float the weights of a model that torchao has quantized alone",
    takes_quantized=True,
)
CENTER_FEATURES = PassSpec(
    "xnnpack.center_features",
    "et_passkit.builtin.xnnpack.passes.center_features:CenterFeatures",
    summary="Take what is always large out of a token before it is rounded, and into the bias",
    default=False,
    calibrated="float",
    assumes_finite=True,
)
GUARD_SOFTMAX = PassSpec(
    "xnnpack.guard_softmax",
    "et_passkit.builtin.xnnpack.passes.guard_softmax:GuardSoftmax",
    summary="Take a softmax along an image's width on its rows",
    after=["core.contiguous_inside", "core.remove_redundant_ops"],
    scopes=["program"],
)
SPLIT_DYNAMIC_SCALES = PassSpec(
    "xnnpack.split_dynamic_scales",
    "et_passkit.builtin.xnnpack.passes.split_dynamic_scales:SplitDynamicScales",
    summary="Quantize an image for each layer alone, under a dynamic preset",
    scopes=["program"],
)
GUARD_MOVEMENTS = PassSpec(
    "xnnpack.guard_movements",
    "et_passkit.builtin.xnnpack.passes.guard_movements:GuardMovements",
    summary="Change a scale after a reshape, a slice or a padding, and not in it",
    after=["core.contiguous_inside", "core.remove_redundant_ops"],
    scopes=["program"],
)
SPLIT_DEQUANTIZE = PassSpec(
    "xnnpack.split_dequantize",
    "et_passkit.builtin.xnnpack.passes.split_dequantize:SplitDequantize",
    summary="Dequantize an image for each reader alone",
    scopes=["delegate"],
)
GUARD_COPIES = PassSpec(
    "xnnpack.guard_copies",
    "et_passkit.builtin.xnnpack.passes.guard_copies:GuardCopies",
    summary="Compute the copy of a result that is also returned itself",
    after=["core.remove_redundant_ops"],
    scopes=["delegate"],
)


def _pass(name: str, summary: str, **fields: Any) -> PassSpec:
    """The pass ``xnnpack.some_name`` is ``SomeName`` in ``passes/some_name.py``."""
    factory = f"{__name__}.passes.{name}:{name.title().replace('_', '')}"
    return PassSpec(f"xnnpack.{name}", factory, summary=summary, **fields)


def _in_order(*specs: PassSpec) -> list[PassSpec]:
    """Each runs on whole programs, after all those before it."""
    names = [_CLEANUP, "core.contiguous_inside", *(spec.name for spec in specs)]
    return [replace(spec, after=names[: k + 2], scopes=["program"]) for k, spec in enumerate(specs)]


_LINEAR = ["aten.linear.default"]
LINEAR_PRODUCTS = _pass(
    "linear_products", "Write a product with a weight as a linear layer", emits=_LINEAR
)
FOR_FLOATS = _in_order(
    _pass(
        "rotate_features",
        "Write the swap of rotary positions as a linear layer",
        emits=_LINEAR,
        assumes_finite=True,  # The other features are multiplied by zero.
    ),
    LINEAR_PRODUCTS,
    _pass("plain_softmax", "Find attention's hidden rows in its mask", assumes_finite=True),
    _pass("average_planes", "Take a group or instance norm inside the delegate", tunable=True),
    _pass("average_rows", "Take means, sums and layer norms inside the delegate", tunable=True),
    _pass(
        "fold_resizes",
        "Fold a nearest resize into the convolution after it",
        tunable=True,
        assumes_finite=True,
    ),
    _pass("split_depthwise", "Split a depthwise convolution of over 25 taps", tunable=True),
    _pass(
        "unfold_convolutions",
        "Write a convolution of a signal or of patches as a linear layer",
        emits=_LINEAR,
        tunable=True,
    ),
    _pass("slice_picks", "Write pads, rolls, strides and nearest resizes without a gather"),
    _pass("respell_floats", "Write an operator that XNNPACK lacks with others that it has"),
    _pass("expand_powers", "Write a square or a cube as products"),
    _pass("fold_constants", "Store what is computed from constants alone"),
    _pass("sink_permutes", "Do arithmetic before a permute that puts the channels first"),
    _pass("infer_sizes", "Write a dynamic reshape or a squeeze as XNNPACK takes it"),
    _pass("merge_transposes", "Do a run of views and transposes in one"),
)
IN_DELEGATES = [
    _pass(
        "keep_channels_last",
        "Let an image meet a weight without being transposed",
        scopes=["delegate"],
    ),
    _pass(
        "cancel_transposes",
        "Merge the backend's own transposes with the model's",
        seam="stored",
        kernel=f"{__name__}.passes.cancel_transposes:view_of_bytes",
    ),
]
_CHANNELS_LAST = "convolution avg_pool2d max_pool2d pad quantize dequantize pointwise".split()


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        partitioners=[
            "executorch.backends.xnnpack.partition.xnnpack_partitioner.XnnpackPartitioner"
        ],
        toolchain="et_passkit.builtin.xnnpack.toolchain.lowering:Xnnpack",
        wide_preset="float",
        seams=["edge", "stored"],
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
    folds = ["core.fold_batch_norm", "core.respell_operators", _CLEANUP]
    stored = _pass(
        "store_computed_weights",
        "Store a layer's weight that is computed from others",
        after=[_CLEANUP],
    )
    lifted = _pass(
        "lift_signals", "Give a signal of two dynamic sizes to a 2-D convolution", after=folds
    )
    # Quantized, such a product is less exact than stock's. The dynamic presets ask for that.
    products = replace(LINEAR_PRODUCTS, default=False, before=[SPLIT_PROJECTIONS.name])
    return [*decoders, softmax, stored, lifted, products, CENTER_FEATURES]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    softmax = replace(
        GUARD_SOFTMAX, after=[spec.name for spec in FOR_FLOATS[:-2]], before=["xnnpack.infer_sizes"]
    )
    return [
        *(FUSE_EMBEDDING, softmax, SPLIT_DYNAMIC_SCALES, *FOR_FLOATS, *IN_DELEGATES),
        *(GUARD_MOVEMENTS, SPLIT_DEQUANTIZE, GUARD_COPIES),
    ]


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    def preset(name: str, summary: str, **fields: Any) -> Preset:
        factory = f"{__name__}.toolchain.presets:{name.replace('-', '_')}"
        return Preset(name, summary, quantizer=factory, **fields)

    dynamic = {"passes": [CENTER_FEATURES.name, LINEAR_PRODUCTS.name]}
    masks = {"core.bound_masks": {"expands_attention": False}}
    return [
        preset("int8", VENDORS_INT8.summary, passes=list(masks), options=masks),
        preset("dynamic-w8", "8-bit weights; activations are scaled on each call", **dynamic),
        preset(
            "dynamic-w4", "4-bit weights in groups; activations are scaled on each call", **dynamic
        ),
        preset("embedding", "8-bit embedding tables, and nothing else"),
        RUNTIME,
        Part(
            "cost_model",
            "time",
            f"{__name__}.toolchain.timing:RuntimeTime",
            "Milliseconds on one thread of this machine",
        ),
    ]
