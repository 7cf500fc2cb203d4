"""What the installed plugins offer for one target."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import CORE, Context, canonical, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.contracts.target import Target
from et_passkit.planning.discovery import Plugin, discover
from et_passkit.planning.parts import Offer, Parts
from et_passkit.planning.pass_options import with_options
from et_passkit.planning.target_options import with_target_options
from et_passkit.planning.targets import find_target


@dataclass(frozen=True)
class Catalog:
    """Every pass and part that serves a target, and the faults of other targets' plugins."""

    context: Context
    target: Target
    steps: tuple[Step, ...]
    parts: Parts
    faults: tuple[str, ...] = ()
    plugins: list[Plugin] = field(default_factory=discover)

    @property
    def name(self) -> str:
        return self.context.name

    def require_toolchain(self) -> None:
        if lacking := self.target.missing():
            raise PasskitError(f"Cannot lower for {self.context.target}: {lacking}")

    @functools.cached_property
    def installed(self) -> dict[tuple[str, str], Step]:
        """By name and stage, the passes for this target and for any other, on any of its chips."""
        found: dict[tuple[str, str], Step] = {}
        for step in (*self.steps, *(s for p in self.plugins for s in _for_any_chip(p))):
            found.setdefault((step.name, step.stage), step)
        return found

    def borrowing(self, names: Collection[str]) -> Catalog:
        """With those of these passes that were written for another target, off by default."""
        if not (lacking := set(names) - {step.name for step in self.steps}):
            return self
        steps = [step for step in self.installed.values() if step.name in lacking]
        for spec in (step.spec for step in steps):
            if spec.seam or spec.meaning or spec.kernel:
                raise PasskitError(
                    f"{spec.name} may serve another target, and not {self.name}: only its own "
                    "backend knows what it makes. Leave it out."
                )
        off = (replace(step, spec=replace(step.spec, default=False)) for step in steps)
        placed = (_at_its_seam(step, self.target, self.context.target) for step in off)
        return replace(self, steps=(*self.steps, *placed))


def catalog(target: str | Any, target_options: Any = None) -> Catalog:
    plugins = discover()
    context, declared = find_target(target, plugins)
    owners = [plugin for plugin in plugins if plugin.name == context.target]
    if owners:
        context = with_target_options(context, declared, target_options)

    steps, offers, faults, known = [], [], [], {plugin.name for plugin in plugins}
    for plugin in plugins:
        try:
            own, parts = plugin.steps(context), plugin.parts(context)
        except PasskitError as fault:
            if plugin in owners or plugin.name == CORE:
                raise
            faults.append(str(fault))
            continue
        known.update(step.spec.namespace for step in own)
        steps += [step for step in own if step.spec.serves(context.target)]
        offers += [Offer(part, plugin) for part in parts]
    if context.target not in known:
        raise _unknown_target(context.target, known, faults)
    if not owners:  # A namespace of other plugins' passes. They were chosen without the sizes.
        context = with_target_options(context, declared, target_options)
    _reject_duplicates(steps)
    for plugin in owners:
        for name, options in plugin.core_passes(context).items():
            steps = _opt_in(steps, canonical(name), options, plugin)
    placed = tuple(_at_its_seam(step, declared, context.target) for step in steps)
    served = Parts(context, declared, offers, owners)
    return Catalog(context, declared, placed, served, tuple(faults), plugins)


def _for_any_chip(plugin: Plugin) -> Iterator[Step]:
    with contextlib.suppress(PasskitError):  # Its own target's plan will say what is wrong.
        for chip in (None, *(plugin.target() or Target()).chips):
            yield from plugin.steps(Context(plugin.name, chip))


def _at_its_seam(step: Step, target: Target, name: str) -> Step:
    seams, seam = canonical_names(target.seams), step.spec.seam
    if step.stage == "pre_quant":
        if seam:
            raise PasskitError(
                f"{step.name} of {step.owner} names a seam, which lies after quantization. "
                "Return it from post_quant_passes or annotate_layout."
            )
        return step
    if step.spec.calibrated:
        raise PasskitError(
            f"{step.name} of {step.owner} is calibrated, which ends before the edge graph. "
            "Return it from pre_quant_passes."
        )
    if seam is None:
        # A backend gives no meaning to the annotations of another vendor's pass.
        is_understood = not step.spec.meaning or step.spec.namespace == name
        is_inside = seams and is_understood and step.spec.scopes == ("delegate",)
        return replace(step, depth=1) if is_inside else step
    if seam not in seams:
        raise PasskitError(
            f"{step.name} of {step.owner} asks for the seam {seam!r}, which {name} does not have."
            f"{did_you_mean(seam, seams)} Its seams: {', '.join(seams) or 'none'}."
        )
    return replace(step, depth=seams.index(seam) + 1)


def _unknown_target(name: str, known: set[str], faults: list[str]) -> PasskitError:
    advice = did_you_mean(name, known) or f" Install its plugin, by convention et-passkit-{name}."
    message = f"There is no target {name!r}.{advice} Installed: {', '.join(sorted(known))}."
    return PasskitError(" ".join([message, *faults]))


def _reject_duplicates(steps: list[Step]) -> None:
    """One distribution may list a pass once in each stage."""
    seen: dict[str, list[Step]] = {}
    for step in steps:
        for other in seen.setdefault(step.name, []):
            if other.stage == step.stage or other.distribution != step.distribution:
                raise PasskitError(
                    f"The pass {step.name} is declared twice, by {other.owner} and by "
                    f"{step.owner}. Rename one, or uninstall one distribution."
                )
        seen[step.name].append(step)


def _opt_in(steps: list[Step], name: str, options: Any, plugin: Plugin) -> list[Step]:
    core = {step.name for step in steps if step.spec.namespace == CORE}
    if name not in core:
        advice = did_you_mean(name, core) or " It may need a newer et-passkit."
        raise PasskitError(f"{plugin} asks for {name!r}, which is no pass of the host.{advice}")
    return [
        replace(step, spec=replace(with_options(step, options).spec, default=True))
        if step.name == name
        else step
        for step in steps
    ]
