"""The hooks. Each part names the target that it serves, since this package has none."""

from et_passkit import Context, Part, PassSpec, Preset, hookimpl

_PARTS, _TARGETS = "et_passkit_extensions.parts", ["xnnpack"]


@hookimpl
def declare_parts(context: Context) -> list[Part | Preset]:
    return [
        Preset(
            "w5", "8-bit activations, 5-bit weights", quantizer=f"{_PARTS}:w5", targets=_TARGETS
        ),
        Part("simulator", "from-file", f"{_PARTS}:FromFile", "A .pte on disk", targets=_TARGETS),
        Part("cost_model", "download", f"{_PARTS}:Download", "Compressed size", targets=_TARGETS),
        Part("reader", "csv", f"{_PARTS}:Csv", "A sample in each row", targets=_TARGETS),
        Part("metric", "max-error", f"{_PARTS}:MaxError", "The worst value", targets=_TARGETS),
    ]


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "extensions.correct_bias",
            "et_passkit_extensions.correct_bias:CorrectBias",
            calibrated="quantized",
            after=["core.round_weights"],
            targets=_TARGETS,
            summary="Move each bias by the mean error of its rounded weights",
            default=False,
        )
    ]
