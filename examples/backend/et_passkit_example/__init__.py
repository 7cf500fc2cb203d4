"""The hooks of the example backend."""

from et_passkit import Context, Part, PassSpec, Target, hookimpl


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(toolchain="et_passkit_example.toolchain:Example")


@hookimpl
def declare_parts(context: Context) -> list[Part]:
    return [Part("simulator", "numpy", "et_passkit_example.toolchain:Npu", "The NPU, in NumPy")]


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, bool]]:
    return {"core.fold_batch_norm": {}}


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "example.fuse_activation",
            "et_passkit_example.passes:FuseActivation",
            after=["core.fold_batch_norm"],
            summary="Let convolutions apply their relu or relu6",
            scopes=["delegate"],
            meaning="et_passkit_example.passes:activated",
            protects=["activation"],
        )
    ]


@hookimpl
def annotate_layout(context: Context) -> list[PassSpec]:
    return [
        PassSpec(
            "example.layout",
            "et_passkit_example.passes:assign_layout",
            summary="Store images channels-last",
            scopes=["delegate"],
            meaning="et_passkit_example.passes:stored",
        )
    ]
