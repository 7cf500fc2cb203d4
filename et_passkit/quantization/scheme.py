"""What a lowering quantizes, and how: a preset for each layer, and coarser weights for some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.fx import Node

from et_passkit.contracts.parts import Preset
from et_passkit.contracts.spec import FLOAT, INT8, resolve
from et_passkit.engine.program import Program
from et_passkit.quantization.layers import layer_of, spelled
from et_passkit.quantization.overrides import Overrides
from et_passkit.toolchain.base import Toolchain

PRESET = "et_passkit.preset"
"""The key of a node's custom ``meta``, which traces keep, with the preset that a pass gave it."""


@dataclass(frozen=True)
class Scheme:
    """Overrides come first, then what passes have set, then ``layers``, then the default.

    Attributes:
        presets: Those of the target, by name.
        layers: The presets that a search has chosen, by each layer as it is `spelled`.
        levels: The largest code that it has chosen for weights, by name.
        given: The presets that passes have given to nodes.
    """

    presets: Mapping[str, Preset]
    default: str
    overrides: Overrides = field(default_factory=Overrides)
    layers: Mapping[tuple[str, str], str] = field(default_factory=dict)
    levels: Mapping[str, int] = field(default_factory=dict)
    given: frozenset[str] = frozenset()

    @property
    def names(self) -> set[str]:
        overridden = (override.preset for override in self.overrides.entries)
        return {self.default, *overridden, *self.layers.values(), *self.given}

    @property
    def in_use(self) -> list[Preset]:
        return [preset for preset in self.presets.values() if preset.name in self.names]

    def preset_of(self, node: Node) -> str:
        if override := self.overrides.at(node):
            return self._for_quantizer(override.preset)
        if given := _given(node):
            return self._for_quantizer(given)
        chosen = self.layers.get(spelled(layer_of(node))) if self.layers else None
        return self._for_quantizer(chosen or self.default)

    def for_graph(self, program: Program) -> Scheme:
        return replace(self, given=frozenset(filter(None, map(_given, program.nodes()))))

    def quantizer(self, toolchain: Toolchain) -> Any:
        """None if all stays in float. To the vendor's, a preset that has its own is float."""
        presets = [preset for preset in self.in_use if preset.quantizes]
        own = {preset.name: resolve(preset.quantizer) for preset in presets if preset.quantizer}
        parts = [make(toolchain.context, partial(self._has, name)) for name, make in own.items()]

        def for_vendor(name: str) -> str:
            return FLOAT if name in own else name

        if len(own) < len(presets):
            default = for_vendor(self._for_quantizer(self.default))
            parts.append(
                toolchain.quantizer()
                if self.names == {INT8}
                else toolchain.mixed_quantizer(default, lambda n: for_vendor(self.preset_of(n)))
            )
        if len(parts) < 2:
            return next(iter(parts), None)
        from torchao.quantization.pt2e.quantizer.composable_quantizer import ComposableQuantizer

        return ComposableQuantizer(parts)

    def _has(self, preset: str, node: Node) -> bool:
        return self.preset_of(node) == preset

    def _for_quantizer(self, name: str) -> str:
        """To a quantizer, half precision is float."""
        return name if name in self.presets and self.presets[name].quantizes else FLOAT


def _given(node: Node) -> str | None:
    return node.meta.get("custom", {}).get(PRESET)
