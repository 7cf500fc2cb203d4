"""The ``xnnpack`` target: ExecuTorch's CPU backend, which every installation has."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit import Context, Part, PassSpec, Preset, Target, hookimpl
from et_passkit.contracts.parts import RUNTIME, VENDORS_INT8

_CLEANUP, _CONTIGUOUS = "core.remove_redundant_ops", "core.contiguous_inside"


def _pass(name: str, summary: str, *after: str, **fields: Any) -> PassSpec:
    """The pass ``xnnpack.some_name`` is ``SomeName`` in ``passes/some_name.py``."""
    factory = f"{__name__}.passes.{name}:{name.title().replace('_', '')}"
    return PassSpec(f"xnnpack.{name}", factory, summary=summary, after=after, **fields)


def _in_order(*specs: PassSpec) -> list[PassSpec]:
    """Each runs on whole programs, and after all before it, whichever of them are disabled."""
    names = [_CLEANUP, _CONTIGUOUS, *(spec.name for spec in specs)]
    return [replace(spec, after=names[: k + 2], scopes=["program"]) for k, spec in enumerate(specs)]


_LINEAR = ["aten.linear.default"]
LINEAR_PRODUCTS = _pass(
    "linear_products", "Write a product with a weight as a linear layer", emits=_LINEAR
)
# Quantized, such a product is less exact than in stock's int8. The dynamic presets ask for that.
QUANTIZE_PRODUCTS = PassSpec(
    "xnnpack.quantize_products",
    LINEAR_PRODUCTS.factory,
    summary="Write a product with a weight as a linear layer, before the quantizer looks for those",
    before=["xnnpack.split_projections"],
    default=False,
)
CENTER_FEATURES = _pass(
    "center_features",
    "Take what is always large out of a token before it is rounded, and into the bias",
    default=False,
    calibrated="float",
    assumes_finite=True,
)
GUARD_SOFTMAX = _pass("guard_softmax", "Take a softmax along an image's width on its rows")
BEFORE_QUANTIZATION = [
    _pass(
        "fuse_attention",
        "Write a decoder's cache in place, and attend to the slots in use",
        before=["core.functionalize_views", "core.bound_masks", _CLEANUP],
        assumes_finite=True,
        takes_quantized=True,
    ),
    _pass(
        "store_weights",
        "Store in float the weights of a model that torchao has quantized alone",
        takes_quantized=True,
    ),
    _pass(
        "store_computed_weights", "Store a layer's weight that is computed from others", _CLEANUP
    ),
    QUANTIZE_PRODUCTS,
    _pass(
        "split_projections",
        "Give each part of a linear layer that is split a layer of its own",
        *("core.respell_operators", _CLEANUP, "core.split_linear"),
    ),
    _pass("hoist_last_token", "Compute the logits of a prompt's last token alone", _CLEANUP),
    _pass(
        "lift_signals",
        "Give a signal of two dynamic sizes to a 2-D convolution",
        *("core.fold_batch_norm", _CLEANUP),
    ),
    replace(GUARD_SOFTMAX, after=["core.bound_masks", _CLEANUP], scopes=["program"]),
    CENTER_FEATURES,
]
FOR_QUANTIZED = [
    _pass(
        "fuse_embedding",
        "Read rows of a quantized embedding table without dequantizing it",
        scopes=["program"],
        emits=[f"quantized_decomposed.embedding_{width}.default" for width in ("byte", "4bit")],
    ),
    _pass(
        "split_dynamic_scales",
        "Quantize an image for each layer alone, under a dynamic preset",
        scopes=["program"],
    ),
]
BEFORE_PARTITIONING = _in_order(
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
    GUARD_SOFTMAX,
    _pass("infer_sizes", "Write a dynamic reshape or a squeeze as XNNPACK takes it"),
    _pass("merge_transposes", "Do a run of views and transposes in one"),
    _pass("guard_movements", "Change a scale after a reshape, a slice or a padding, and not in it"),
)
IN_DELEGATES = [
    _pass(
        "guard_copies",
        "Compute the copy of a result that is also returned itself",
        _CLEANUP,
        scopes=["delegate"],
    ),
    _pass("split_dequantize", "Dequantize an image for each reader alone", scopes=["delegate"]),
    _pass(
        "keep_channels_last",
        "Let an image meet a tensor of lower rank without being transposed",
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
        "core.respell_operators": {"when": ["prelu !4d", "addmm", "round"]},
        # Neither XNNPACK nor the runtime has a kernel for these, so the program would not load.
        "core.split_pools": {"when": ["3d", "adaptive max"]},
        "core.select_median": {"has_topk": True},
        # These gain in benchmarks/xnnpack_folds.py. core.fold_padding does not.
        # core.fold_pixel_scaling makes weights smaller than this quantizer's least step allows.
        "core.fold_space_to_depth": {},
        "core.fold_channel_shuffle": {},
        "core.split_linear": {},
        "core.hoist_slices": {},
    }


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return BEFORE_QUANTIZATION


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [*FOR_QUANTIZED, *BEFORE_PARTITIONING, *IN_DELEGATES]


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    def preset(name: str, summary: str, **fields: Any) -> Preset:
        factory = f"{__name__}.toolchain.presets:{name.replace('-', '_')}"
        return Preset(name, summary, quantizer=factory, **fields)

    dynamic = {"passes": [CENTER_FEATURES.name, QUANTIZE_PRODUCTS.name]}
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
