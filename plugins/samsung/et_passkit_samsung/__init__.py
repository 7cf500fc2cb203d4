"""et-passkit's plugin for Samsung's Exynos NPUs (ENN)."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

from et_passkit import Context, PassSpec, Target, hookimpl

_NATIVE_MODULE = "backends/samsung/python/PyEnnWrapperAdaptor*"
_CLEANUPS = ("core.remove_redundant_ops", "core.fold_batch_norm")

CLAMP_TO_RELU = PassSpec(
    "samsung.clamp_to_relu",
    "et_passkit_samsung.clamp_to_relu:ClampToRelu",
    after=_CLEANUPS,
    summary="Spell a convolution's clamp as the relu or relu6 that the quantizer fuses",
)
GUARD_ACTIVATION = PassSpec(
    "samsung.guard_activation",
    "et_passkit_samsung.guard_activation:GuardActivation",
    after=[*_CLEANUPS, CLAMP_TO_RELU.name],
    summary="Spell as clamp the activations that the backend would crash on or lose",
)
FUSE_CONV_ACTIVATION = PassSpec(
    "samsung.fuse_conv_activation",
    "et_passkit_samsung.fuse_conv_activation:FuseConvActivation",
    after=[*_CLEANUPS, GUARD_ACTIVATION.name],
    summary="Mark convolutions that ENN runs together with their relu or relu6",
    meaning="et_passkit_samsung.fuse_conv_activation:apply_activation",
    protects=["activation"],
)


@hookimpl
def declare_target(context: Context) -> Target:
    return Target(
        chips=["e9955", "e9965"],
        partitioners=["executorch.backends.samsung.partition.enn_partitioner.EnnPartitioner"],
        toolchain="et_passkit_samsung.toolchain:Enn",
        missing=_missing,
    )


@hookimpl
def use_core_passes(context: Context) -> dict[str, dict[str, Any]]:
    return {
        "core.remove_redundant_ops": {"backend_chooses_layout": True},
        # The backend folds batch norm only after it has looked for activations to fuse.
        "core.fold_batch_norm": {},
    }


@hookimpl
def pre_quant_passes(context: Context) -> list[PassSpec]:
    return [CLAMP_TO_RELU, GUARD_ACTIVATION]


@hookimpl
def post_quant_passes(context: Context) -> list[PassSpec]:
    return [GUARD_ACTIVATION, FUSE_CONV_ACTIVATION]


def _missing() -> str | None:
    # Asking for the module itself would import its parents.
    executorch = importlib.util.find_spec("executorch")
    folders = (executorch and executorch.submodule_search_locations) or ()
    if any(any(Path(folder).glob(_NATIVE_MODULE)) for folder in folders):
        return None
    return (
        "Samsung's native module PyEnnWrapperAdaptor is not installed. Build ExecuTorch's Samsung "
        "backend with the Exynos AI LiteCore SDK. The passes run without it, through "
        "et_passkit.plan('samsung')."
    )
