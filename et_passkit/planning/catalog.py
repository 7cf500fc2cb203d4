"""What the installed plugins offer for one target."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import CORE, Context, Target, canonical, canonical_names, resolve
from et_passkit.contracts.step import Step
from et_passkit.planning.discovery import Plugin, discover
from et_passkit.planning.target_options import with_target_options


class UnclaimedPartitionerError(PasskitError):
    """No installed plugin recognises a partitioner."""


@dataclass(frozen=True)
class Catalog:
    """Every pass that serves a target, on or off, and the faults of other targets' plugins."""

    context: Context
    target: Target
    steps: tuple[Step, ...]
    faults: tuple[str, ...]

    @property
    def name(self) -> str:
        """``"target"``, or ``"target:chip"``."""
        return ":".join(filter(None, (self.context.target, self.context.chip)))

    def require_toolchain(self) -> None:
        if lacking := self.target.missing():
            raise PasskitError(f"Cannot lower for {self.context.target}: {lacking}")


def catalog(target: str | Any, target_options: Any = None) -> Catalog:
    plugins = discover()
    context = _read_name(target) if isinstance(target, str) else _claim(target, plugins)
    owners = [plugin for plugin in plugins if plugin.name == context.target]
    declared = _declaration(owners)
    if context.chip and owners:
        context = replace(context, chip=_find_chip(context, declared))
    if owners:
        context = with_target_options(context, declared, target_options)

    steps, faults, known = [], [], {plugin.name for plugin in plugins}
    for plugin in plugins:
        try:
            offered = plugin.passes(context)
        except PasskitError as fault:
            if plugin in owners or plugin.name == CORE:
                raise
            faults.append(str(fault))
            continue
        known.update(spec.namespace for _, spec in offered)
        steps += [
            Step(spec, stage, plugin.distribution, plugin.version, "", plugin.predates_probes)
            for stage, spec in offered
            if spec.serves(context.target)
        ]
    if context.target not in known:
        raise _unknown_target(context.target, known, faults)
    if not owners:  # A namespace of other plugins' passes. They were chosen without the sizes.
        context = with_target_options(context, declared, target_options)
    _reject_duplicates(steps)
    for plugin in owners:
        for name, options in plugin.core_passes(context).items():
            steps = _opt_in(steps, canonical(name), options, plugin)
    placed = tuple(_at_its_seam(step, declared, context.target) for step in steps)
    return Catalog(context, declared, placed, tuple(faults))


def _at_its_seam(step: Step, target: Target, name: str) -> Step:
    seams, seam = canonical_names(target.seams), step.spec.seam
    if step.stage == "pre_quant":
        if seam:
            raise PasskitError(
                f"{step.name} of {step.owner} names a seam, which lies after quantization. "
                "Return it from post_quant_passes or annotate_layout."
            )
        return step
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


def _read_name(text: str) -> Context:
    name, _, chip = text.partition(":")
    return Context(canonical(name), canonical(chip) or None)


def _claim(partitioner: Any, plugins: list[Plugin]) -> Context:
    partitioner = getattr(partitioner, "__wrapped__", partitioner)
    if named := getattr(partitioner, "passkit_target", None):
        return replace(_read_name(named), partitioner=partitioner)
    kind = type(partitioner)
    if isinstance(partitioner, type) or not hasattr(partitioner, "partition"):
        raise PasskitError(
            f"A target is a name such as 'xnnpack' or a Partitioner instance, not {partitioner!r}."
        )
    module = kind.__module__.split(".")
    vendor = module[2] if module[:2] == ["executorch", "backends"] else None
    claims, faults = [], []
    for plugin in plugins:
        try:
            target = plugin.target()
        except PasskitError as fault:
            if plugin.name == vendor:
                raise
            faults.append(str(fault))
            continue
        if target and target.claims(partitioner):
            claims.append((plugin, target))
    if len(claims) > 1:
        raise PasskitError(
            f"{kind.__name__} is claimed by {' and '.join(str(plugin) for plugin, _ in claims)}. "
            "Uninstall one of them."
        )
    if not claims:
        advice = f"Install et-passkit-{vendor}" if vendor else "Install its vendor's plugin"
        message = f"No plugin recognises {kind.__name__}. {advice}, or name a target instead."
        raise UnclaimedPartitionerError(" ".join([message, *faults]))
    plugin, target = claims[0]
    chip = resolve(target.chip_of)(partitioner) if target.chip_of else None
    return Context(plugin.name, chip and canonical(chip), partitioner)


def _declaration(owners: list[Plugin]) -> Target:
    declared = [(plugin, target) for plugin in owners if (target := plugin.target())]
    if len(declared) > 1:
        raise PasskitError(
            f"The target {owners[0].name!r} is declared by "
            f"{' and '.join(str(plugin) for plugin, _ in declared)}. Uninstall one of them."
        )
    return declared[0][1] if declared else Target()


def _find_chip(context: Context, target: Target) -> str | None:
    """The chip as its plugin spells it."""
    assert context.chip is not None
    spellings = {canonical(chip).replace("_", "-"): chip for chip in target.chips}
    if chip := spellings.get(context.chip.replace("_", "-")):
        return chip
    if context.partitioner is not None:  # The vendor's own code has accepted it.
        return context.chip
    if not target.chips:
        raise PasskitError(f"{context.target} has no chips. Leave out ':{context.chip}'.")
    raise PasskitError(
        f"{context.target} has no chip {context.chip!r}.{did_you_mean(context.chip, target.chips)}"
        f" Its chips are {', '.join(target.chips)}."
    )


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


def with_options(step: Step, options: Any) -> Step:
    """The step with some of its declared options set."""
    declared = step.spec.options
    for option in options:
        if option not in declared:
            raise PasskitError(
                f"{step.name} has no option {option!r}.{did_you_mean(option, declared)} "
                f"Its options: {', '.join(declared) or 'none'}."
            )
    return replace(step, spec=replace(step.spec, options={**declared, **options}))
