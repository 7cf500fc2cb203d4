"""The parts that one chip has, and the user's choice among them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from et_passkit.contracts.errors import PasskitError, describe, unknown
from et_passkit.contracts.parts import KINDS, RUNTIME, VENDORS_INT8, Kind
from et_passkit.contracts.spec import (
    AUTO,
    CORE,
    FLOAT,
    INT8,
    Context,
    canonical,
    canonical_names,
    resolve,
)
from et_passkit.contracts.target import Target
from et_passkit.planning.discovery import HOST, Plugin


@dataclass(frozen=True)
class Offer:
    """A `Part` or a `Preset`, and the plugin that gave it. None stands for the host."""

    part: Any
    plugin: Plugin | None = None

    @property
    def distribution(self) -> str:
        return self.plugin.distribution if self.plugin else HOST

    def serves(self, target: str) -> bool:
        named = canonical_names(self.part.targets or (self.plugin.name if self.plugin else CORE))
        return target in named or CORE in named


class Parts:
    """Only a target's own plugin sets its defaults, so installing another changes no result.

    Attributes:
        offers: By kind, then by name. The target's own come first, and the host's next.
    """

    def __init__(
        self,
        context: Context,
        target: Target,
        offers: Iterable[Offer] = (),
        owners: Sequence[Plugin] = (),
    ) -> None:
        self._context, self._target = context, target
        served = [offer for offer in offers if offer.serves(context.target)]
        own = [Offer(preset, owner) for owner in owners[:1] for preset in target.presets]
        own += [offer for offer in served if offer.plugin in owners and context.target != CORE]
        if target.toolchain != Target.toolchain and all(o.part.name != INT8 for o in own):
            own.insert(0, Offer(VENDORS_INT8, owners[0]))
        if all(offer.part.kind != "simulator" for offer in own):
            own.append(Offer(RUNTIME))
        self._defaults = {offer.part.kind: offer.part.name for offer in reversed(own)}
        others = sorted((o for o in served if o not in own), key=lambda o: o.distribution != HOST)
        self.offers: dict[Kind, dict[str, Offer]] = {kind: {} for kind in KINDS}
        for offer in (*own, *others):
            kind, name = offer.part.kind, offer.part.name
            if (rival := self.offers[kind].setdefault(name, offer)) is not offer:
                raise PasskitError(
                    f"The {_words(kind)} {name!r} of {context.target} is declared twice, by "
                    f"{rival.distribution} and by {offer.distribution}. Rename one, or uninstall "
                    "one distribution."
                )
        self.presets = {name: offer.part for name, offer in self.offers["preset"].items()}

    @property
    def quantizers(self) -> list[str]:
        """The presets and ``float``, and ``auto`` if the chip has the presets that it mixes."""
        can_mix = {INT8, self._target.wide_preset or FLOAT} <= {*self.presets, FLOAT}
        return [*self.presets, FLOAT, *[AUTO] * can_mix]

    def preset_name(self, text: object, may_be_auto: bool = False) -> str:
        """A preset's name or ``float``, however it was typed."""
        known = [name for name in self.quantizers if may_be_auto or name != AUTO]
        if (name := canonical(str(text))) not in known:
            if self._context.target == CORE and (partitioner := self._context.partitioner):
                raise PasskitError(
                    f"No plugin claims {type(partitioner).__name__}, so it has no preset {text!r}. "
                    "Pass its vendor's Quantizer, or install its vendor's plugin."
                )
            raise unknown(self._context.name, "preset", text, known)
        return name

    def find(self, kind: Kind, name: str | None) -> Offer | None:
        """The part of that name, or else the target's first, if it has one."""
        if name is not None and canonical(str(name)) not in self.offers[kind]:
            raise unknown(self._context.name, _words(kind), name, self.offers[kind])
        return self.offers[kind].get(canonical(name or self._defaults.get(kind, "")))

    def build(self, kind: Kind, name: str | None = None) -> Any:
        if (offer := self.find(kind, name)) is None:
            return None
        try:
            return resolve(offer.part.factory)(self._context)
        except Exception as error:
            raise PasskitError(
                f"The {_words(kind)} {offer.part.name!r} cannot be made ({describe(error)}). "
                f"Choose another, or repair {offer.distribution}."
            ) from error


def _words(kind: Kind) -> str:
    return kind.replace("_", " ")
