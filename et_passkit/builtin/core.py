"""The ``core`` passes and parts, which serve every target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from et_passkit import Context, Part, PassSpec, hookimpl
from et_passkit.contracts.errors import PasskitError, unknown
from et_passkit.contracts.spec import canonical_names

_CLEANUP, _MASK_LEAK = "core.remove_redundant_ops", 1e-3  # Attention's weight on hidden scores.
_LIMITS = ("max_stride", "max_kernel", "max_taps")


def _pass(name: str, summary: str, *after: str, folder: str = "passes", **fields: Any) -> PassSpec:
    """The pass ``core.some_name`` is ``SomeName`` in ``some_name.py``. Plugins opt in."""
    return PassSpec(
        f"core.{name}",
        f"et_passkit.{folder}.{name}:{name.title().replace('_', '')}",
        after=[f"core.{earlier}" for earlier in after] + [_CLEANUP] * ("calibrated" not in fields),
        summary=summary,
        default=False,
        takes=dict.fromkeys(_LIMITS, int | None) | fields.pop("takes", {}),
        **fields,
    )


@dataclass(frozen=True)
class _When:
    """What a pass's option ``when`` may name."""

    traits: list[str]

    def check(self, when: Any) -> None:
        texts = [when] if isinstance(when, str) else when
        if not (isinstance(texts, list | tuple) and all(isinstance(t, str) for t in texts)):
            raise PasskitError("Give a list of descriptions, each of traits.")
        for word in " ".join(canonical_names(texts)).split():
            if word.removeprefix("!") not in self.traits:
                raise unknown("It", "trait", word.removeprefix("!"), self.traits)


def _legalising(name: str, summary: str, traits: str, *after: str, **fields: Any) -> PassSpec:
    """A pass that fires where a layer has the ``traits`` which its option ``when`` describes."""
    check = _When(traits.split()).check
    options = {"when": [""]} | fields.pop("options", {})
    return _pass(name, summary, *after, options=options, takes={"when": check}, **fields)


_calibrated = partial(_pass, folder="calibration.passes", calibrated="quantized")
_remedy = partial(_calibrated, remedy=True)
ON_BOTH_SIDES = [
    PassSpec(
        _CLEANUP,
        "et_passkit.passes.remove_redundant_ops:RemoveRedundantOps",
        summary="Drop copies that change nothing",
        options={"backend_chooses_layout": False},
    ),
    _pass("fold_batch_norm", "Fold batch norm into the convolution or linear layer before it"),
]
FOR_SPEED = [
    _pass(
        "fold_pixel_scaling",
        "Fold the normalising of an image of bytes into the first convolution",
        "fold_batch_norm",
        before=["core.fold_padding"],
        options={"pixels_at_once": 1},
    ),
    _pass(
        "fold_padding",
        "Fold zero padding into the convolution after it",
        options={"max_stride": None, "grow_depthwise": False},
        assumes_finite=True,  # A kernel that has grown multiplies a neighbour by zero.
    ),
    _pass(
        "fold_space_to_depth",
        "Fold a space-to-depth into the convolution after it",
        "fold_padding",
        options={"max_stride": None, "max_kernel": None, "keep_row_views": False},
    ),
    _pass("fold_channel_shuffle", "Fold channel shuffles into the weights around them"),
    _pass("split_linear", "Give query, key and value a linear layer each"),
    _pass("hoist_slices", "Compute only the rows that a later slice keeps", "split_linear"),
    _pass(
        "fold_layer_norm_affine",
        "Fold a layer norm's scale and shift into the layers after it",
        "hoist_slices",
    ),
]
LEGALISING = [
    replace(
        _pass(
            "cache_as_ports",
            "Take a decoder's cache as an input, and give it back with its new rows",
        ),
        after=[],
        before=[_CLEANUP, "core.store_constants", "core.functionalize_views"],
        ports="et_passkit.passes.cache_as_ports:caches",
        assumes_finite=True,  # With several rows, a slot is a sum in which the others count zero.
    ),
    _pass(
        "bound_masks",
        "Keep an attention mask from setting the scale of the scores",
        "store_constants",
        "hoist_slices",  # It would rebuild a marked node without its mark.
        options={"leak": _MASK_LEAK, "expands_attention": True},
        approximates=_MASK_LEAK,
    ),
    _legalising("unroll_recurrent", "Write an LSTM, GRU or RNN as linear layers and gates", "cell"),
    _legalising(
        "explicit_padding",
        "Give a convolution's padding in numbers, or as a pad before it",
        "named asymmetric padded long_stride 1d 2d 3d",
        "fold_padding",
        options={"max_stride": None},
    ),
    _legalising(
        "split_transposed_conv",
        "Write a transposed convolution as ordinary ones, interleaved",
        "1d 2d 3d grouped depthwise dilated strided overcropped lopsided by_1_or_2",
        *("fold_batch_norm", "fold_padding"),
        assumes_finite=True,  # A phase with fewer taps multiplies a neighbour by zero.
    ),
    _legalising(
        "flatten_conv3d",
        "Write a 3-D convolution as a 2-D one over its planes",
        "wide dilated_depth depthwise",
        *("explicit_padding", "split_transposed_conv"),
    ),
    _legalising(
        "slice_padding",
        "Write reflected, replicated and circular padding as slices",
        "reflect replicate circular 1d 2d 3d unbatched cropping",
    ),
    _legalising(
        "split_pools",
        "Write a pool as one step along each axis",
        "average max adaptive 1d 2d 3d unbatched batched of_an_input padded overhanging dilated "
        "strided uneven tiling even_tiles global long_stride long_kernel wide_edges divisor",
        "fold_padding",
        options=dict.fromkeys(_LIMITS),
        assumes_finite=True,  # A matrix multiplies what lies outside a window by zero.
    ),
    _legalising(
        "split_resizes",
        "Write a resize as one step along each axis",
        "nearest nearest_exact linear cubic antialiased 1d 2d 3d batched aligned fractional "
        "by_2_4_8 shrinking inexact",
        "fold_padding",
        assumes_finite=True,
    ),
    _legalising(
        "expand_norms",
        "Write instance and L2 norms as sums, products and rsqrt",
        "instance_norm tracked 3d rms_norm normalize bare cosine_similarity",
        assumes_finite=True,
    ),
    _legalising(
        "respell_operators",
        "Write an operator that the backend lacks with others that it has",
        "log2 log10 log_sigmoid softplus mish clamp_min clamp_max clip expand_as reshape_as "
        "narrow mt swapaxes swapdims max min addcmul threshold jumping square trunc round stack "
        "addmm bitwise_not relu6 prelu repeat_interleave 4d",
    ),
    _pass(
        "select_median",
        "Take a median with topk, or with a sorting network",
        options={"has_topk": False},
        assumes_finite=True,
    ),
    _legalising(
        "store_constants",
        "Store the planes that the graph builds from numbers alone",
        "integers assigned",
        "unroll_recurrent",
        before=["core.split_linear"],
    ),
]
FUNCTIONALIZE_VIEWS = replace(
    _pass(
        "functionalize_views",
        "Turn a write through a view into a value that later readers use",
        "store_constants",
    ),
    default=True,
)
CONTIGUOUS_INSIDE = _pass(
    "contiguous_inside",
    "Store weights and inner values row-major, where a kernel needs that",
    "fold_batch_norm",
    options={"spares": [], "delegates_copies": False, "spares_quantized": False},
    scopes=["program"],
)
CALIBRATED = [
    _calibrated(
        "calibrate_masks", "Make marked masks as shallow as the data allow", calibrated="float"
    ),
    _calibrated(
        "separate_outputs",
        "Keep the ranges of an output's parts apart, where one scale would lose one",
        "calibrate_masks",
        calibrated="float",
    ),
    _remedy(
        "widen_state",
        "Give the loop of a model's state more bits",
        "separate_outputs",
        calibrated="float",
    ),
    _remedy(
        "equalize_channels",
        "Bring a layer's channels to one range, and let the next layer undo that",
        "widen_state",
        calibrated="float",
        assumes_finite=True,
    ),
    _remedy(
        "fit_ranges",
        "Give scales of 8 bits the range with the least error in what is read",
        "equalize_channels",
        calibrated="observed",
    ),
    _calibrated(
        "keep_bytes", "Give each value of a uint8 input a code", "fit_ranges", calibrated="observed"
    ),
    _calibrated(
        "tie_feedback",
        "Give state that is fed back one scale at both ports",
        *("fit_ranges", "leave_headroom"),
        calibrated="observed",
    ),
    _calibrated("leave_headroom", "Widen ranges of over 8 bits by half", calibrated="observed"),
    _calibrated("fit_biases", "Widen a channel's scale until its bias fits"),
    _calibrated(
        "share_weight_scales",
        "Give a weight that the chip waits for one scale, where calibration shows no harm",
        "fit_biases",
        options={"max_rows": 256},
    ),
    _calibrated(
        "coarsen_weights", "Give weights the levels that auto chose", "share_weight_scales"
    ),
    _calibrated(
        "round_weights",
        "Let the weights not yet rounded make up for each error",
        *("fit_biases", "share_weight_scales", "coarsen_weights"),
    ),
    _remedy(
        "correct_biases",
        "Move each bias to the least error behind its layer's nonlinearity",
        *("tie_feedback", "share_weight_scales", "coarsen_weights", "round_weights"),
    ),
]
PARTS: list[tuple[Any, str, str, str]] = [
    ("cost_model", "operations", "precision.counting:Operations", "A count of multiplications"),
    ("reader", "photographs", "data.photographs:PhotographReader", "A folder of photographs"),
    ("reader", "tensors", "data.tensors:TensorReader", "Arrays in .npy, .npz and .pt files"),
    ("reader", "recordings", "data.recordings:RecordingReader", "Sound in WAV and FLAC files"),
    ("reader", "text", "data.text:TextReader", "Lines of text, through a tokenizer"),
    ("metric", "top1", "accuracy.metrics:Top1", "Rows whose best class is their label"),
    ("metric", "top5", "accuracy.metrics:Top5", "Rows whose label is among the best five"),
    ("metric", "sqnr", "accuracy.metrics:Sqnr", "Signal to noise in dB, of the worst output"),
    ("metric", "cosine", "accuracy.metrics:Cosine", "Cosine similarity, of the worst output"),
    ("metric", "agreement", "accuracy.metrics:Agreement", "Rows with the float model's class"),
    ("metric", "perplexity", "accuracy.metrics:Perplexity", "Of the tokens that really follow"),
    ("metric", "token_agreement", "accuracy.metrics:TokenAgreement", "The float model's tokens"),
    ("loader", "hf", "hub.huggingface:HuggingFace", "A model of transformers, by name or folder"),
    ("loader", "timm", "hub.classifiers:Timm", "A classifier of timm, by name or folder"),
]


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    tunable = (replace(spec, tunable=True) for spec in FOR_SPEED)
    return [*ON_BOTH_SIDES, *tunable, *LEGALISING, FUNCTIONALIZE_VIEWS, *CALIBRATED]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [*ON_BOTH_SIDES, CONTIGUOUS_INSIDE]


@hookimpl
def declare_parts(context: Context) -> list[Part]:
    return [Part(kind, name, f"et_passkit.{at}", summary) for kind, name, at, summary in PARTS]
