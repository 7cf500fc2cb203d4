"""From a target's name, or a partitioner, to the context and the declaration that it stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import CORE, Context, canonical, resolve
from et_passkit.contracts.target import Target
from et_passkit.planning.discovery import Plugin


class UnclaimedPartitionerError(PasskitError):
    """No plugin that could be loaded recognises a partitioner."""


def find_target(target: str | Any, plugins: list[Plugin]) -> tuple[Context, Target]:
    context = _read_name(target) if isinstance(target, str) else _claim(target, plugins)
    owners = [plugin for plugin in plugins if plugin.name == context.target]
    if context.chip and owners:
        context = replace(context, chip=_find_chip(context, _declaration(owners)))
    return context, _declaration(owners, context)


def unwrapped(partitioner: Any) -> Any:
    return getattr(partitioner, "__wrapped__", partitioner)


def _read_name(text: str) -> Context:
    name, _, chip = text.partition(":")
    return Context(canonical(name), canonical(chip) or None)


def _claim(partitioner: Any, plugins: list[Plugin]) -> Context:
    partitioner = unwrapped(partitioner)
    if named := getattr(partitioner, "passkit_target", None):
        return replace(_read_name(named), partitioner=partitioner)
    kind = type(partitioner)
    if isinstance(partitioner, type) or not hasattr(partitioner, "partition"):
        raise PasskitError(
            f"A target is a name such as 'xnnpack' or a Partitioner instance, not {partitioner!r}."
        )
    module = kind.__module__.split(".")
    vendor = module[2] if module[:2] == ["executorch", "backends"] else None
    claims, faults = dict[int, list[tuple[Plugin, Target]]](), []
    for plugin in plugins:
        try:
            target = plugin.target()
        except PasskitError as fault:
            if plugin.name == vendor:
                raise
            faults.append(str(fault))
            continue
        if target and (distance := target.distance_to(partitioner)) is not None:
            claims.setdefault(distance, []).append((plugin, target))
    if not claims and faults:
        message = f"No plugin recognises {kind.__name__}, and one that might is broken."
        raise UnclaimedPartitionerError(" ".join([message, *faults]))
    if not claims:
        return Context(CORE, None, partitioner)
    (plugin, target), *rivals = claims[min(claims)]  # The more specific class wins.
    if rivals:
        raise PasskitError(
            f"{kind.__name__} is claimed by {plugin} and {rivals[0][0]}. Uninstall one of them."
        )
    chip = resolve(target.chip_of)(partitioner) if target.chip_of else None
    return Context(plugin.name, chip and canonical(chip), partitioner)


def _declaration(owners: list[Plugin], context: Context | None = None) -> Target:
    declared = [(plugin, target) for plugin in owners if (target := plugin.target(context))]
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
