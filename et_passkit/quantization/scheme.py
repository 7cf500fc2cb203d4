"""What a lowering quantizes, and how: a preset for each layer, and coarser weights for some."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from et_passkit.contracts.spec import FLOAT, INT8, Preset
from et_passkit.quantization.layers import Layer, layer_of
from et_passkit.quantization.overrides import Overrides
from et_passkit.quantization.weights import Rounded


@dataclass(frozen=True)
class Scheme:
    """Overrides come first, then ``layers``, then the default.

    Attributes:
        presets: Those of the target, by name.
        layers: The presets that a search has chosen.
        weights: The weights that it has rounded, by name.
        levels: The largest code of each of those.
    """

    presets: Mapping[str, Preset]
    default: str
    overrides: Overrides = field(default_factory=Overrides)
    layers: Mapping[Layer, str] = field(default_factory=dict)
    weights: Mapping[str, Rounded] = field(default_factory=dict)
    levels: Mapping[str, int] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        return {self.default, *(o.preset for o in self.overrides.entries), *self.layers.values()}

    @property
    def in_use(self) -> list[Preset]:
        return [preset for preset in self.presets.values() if preset.name in self.names]

    @property
    def quantizes(self) -> bool:
        return any(self.for_quantizer(name) != FLOAT for name in self.names)

    @property
    def is_vendors_own(self) -> bool:
        return self.names == {INT8}

    def for_quantizer(self, name: str) -> str:
        """To a quantizer, half precision is float."""
        return name if name in self.presets and self.presets[name].quantizes else FLOAT

    def preset_of(self, node: Node) -> str:
        if override := self.overrides.at(node):
            return self.for_quantizer(override.preset)
        chosen = self.layers.get(layer_of(node)) if self.layers else None
        return self.for_quantizer(chosen or self.default)
