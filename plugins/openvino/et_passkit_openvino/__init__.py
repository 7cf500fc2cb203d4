"""et-passkit's plugin for OpenVINO."""

from __future__ import annotations

from typing import Any

from et_passkit import Context, Option, Part, PassSpec, Preset, Target, hookimpl

_CLEANUPS = "core.remove_redundant_ops", "core.contiguous_inside"
# These do not convert, or come out wrong. Elsewhere OpenVINO's own pools are faster.
_POOLS = ["adaptive max", "average padded overhanging", "average divisor"]
_FOR_INT8: dict[str, Any] = {
    "passes": ["core.unroll_recurrent"],  # NNCF fails on a whole LSTM.
    "options": {"core.split_pools": {"when": [*_POOLS, "average padded"]}},
}


def _pass(name: str, summary: str, **fields: Any) -> PassSpec:
    """The pass ``openvino.some_name`` is ``SomeName`` in ``passes/some_name.py``."""
    factory = f"{__name__}.passes.{name}:{name.title().replace('_', '')}"
    return PassSpec(f"openvino.{name}", factory, summary=summary, after=_CLEANUPS, **fields)


def _preset(name: str, summary: str, **fields: Any) -> Preset:
    return Preset(name, summary, quantizer=f"{__name__}.toolchain.presets:{name.title()}", **fields)


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        partitioners=["executorch.backends.openvino.partitioner.OpenvinoPartitioner"],
        toolchain=f"{__name__}.toolchain.lowering:OpenVino",
        presets=[
            _preset("int8", "8-bit activations, and weights that saturate on no CPU", **_FOR_INT8),
            _preset("w8", "8-bit weights; activations stay in float"),
            _preset("w4", "4-bit weights in groups; activations stay in float"),
        ],
        wide_preset="float",
        options=[
            Option("vnni", "Every device has VNNI, so int8 weights may use all 8 bits", kind=bool)
        ],
        has_dynamic_shapes=True,
    )


@hookimpl
def declare_parts(context: Context) -> list[Part]:
    return [
        Part("simulator", "runtime", "et_passkit:RuntimeSimulator", "The ExecuTorch runtime"),
        Part("cost_model", "time", "et_passkit:RuntimeTimer", "Milliseconds on this machine"),
    ]


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {
        "core.fold_batch_norm": {},
        "core.contiguous_inside": {},  # OpenVINO reads every input as row-major.
        "core.split_pools": {"when": _POOLS},
        "core.slice_padding": {"when": ["circular"]},
        "core.respell_operators": {"when": ["round", "trunc"]},
        "core.select_median": {"has_topk": True},
    }


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        _pass(
            "expand_dequantize",
            "Write a weight's dequantize as a cast and a product",
            emits=["aten.stack.default", "aten.bitwise_right_shift.Tensor_Scalar"],
        ),
        _pass("share_dequantize", "Keep codes from passing between two delegates"),
        _pass("respell_logic", "Join masks with the bitwise operators"),
    ]
