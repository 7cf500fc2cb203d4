"""The hooks. All are optional, and all only collect: the host decides the order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from et_passkit.contracts.parts import Part, Preset
from et_passkit.contracts.spec import Context, PassSpec, Stage
from et_passkit.contracts.target import Target

PROJECT = "et_passkit"
STAGE_HOOKS: dict[Stage, str] = {
    "pre_quant": "pre_quant_passes",
    "post_quant": "post_quant_passes",
    "layout": "annotate_layout",
}

hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


@_hookspec
def pre_quant_passes(context: Context) -> Iterable[PassSpec] | None:
    """Passes for the ATen graph, before the quantizer sees it.

    >>> return [PassSpec("acme.gather_patches", "acme.patches:GatherPatches")]
    """


@_hookspec
def post_quant_passes(context: Context) -> Iterable[PassSpec] | None:
    """Passes for the edge graph, which may be quantized.

    >>> return [PassSpec("acme.fuse", "acme.fuse:Fuse", after=["core.remove_redundant_ops"])]
    """


@_hookspec
def annotate_layout(context: Context) -> Iterable[PassSpec] | None:
    """Edge passes that choose storage orders. They run last.

    >>> return [PassSpec("acme.layout", "acme.layout:annotate")]
    """


@_hookspec
def declare_target(context: Context) -> Target | None:
    """The chips, partitioners and toolchain of the plugin's own target.

    It is asked without a chip for its chips and partitioners, and then with the chip for the rest.

    >>> return Target(chips=["a1"], partitioners=["acme.backend.AcmePartitioner"])
    """


@_hookspec
def use_core_passes(context: Context) -> Mapping[str, Mapping[str, Any]] | None:
    """The host's passes that the plugin's own target wants on, each with its options.

    >>> return {"core.fold_batch_norm": {}}
    """


@_hookspec
def declare_parts(context: Context) -> Iterable[Part | Preset] | None:
    """Presets, simulators, cost models, readers, metrics and loaders, for any target and chip.

    >>> return [Part("simulator", "board", "acme.board:Board", targets=["arm"])]
    """
