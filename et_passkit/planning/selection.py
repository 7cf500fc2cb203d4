"""Choose among a catalog's passes, as the user asks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.parts import Preset
from et_passkit.contracts.spec import canonical, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog
from et_passkit.planning.pass_options import with_options


@dataclass(frozen=True)
class Selection:
    """The arguments of `plan` that choose passes."""

    only: tuple[str, ...] | None = None
    enable: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def adding(self, preset: Preset) -> Selection:
        """With its passes that are not disabled. No passes at all is stock, and stays so."""
        if self.only == () and not self.enable:
            return self
        options = {canonical(name): dict(values) for name, values in preset.options.items()}
        for name, values in self.options.items():
            options.setdefault(canonical(name), {}).update(values)
        added = (name for name in preset.all_passes if name not in self.disable)
        return replace(self, enable=(*self.enable, *added), options=options)


def select(catalog: Catalog, selection: Selection) -> list[Step]:
    """The steps that run, with their options set."""
    enabled, disabled = _known(selection.enable, catalog), _known(selection.disable, catalog)
    if both := enabled & disabled:
        raise PasskitError(
            f"{', '.join(sorted(both))} is both enabled and disabled. Name it only once."
        )
    chosen = None if selection.only is None else _known(selection.only, catalog)
    options = {canonical(name): values for name, values in selection.options.items()}
    _known(options, catalog)
    offered = [with_options(step, options.get(step.name, {})) for step in catalog.steps]

    def runs(step: Step) -> bool:
        wanted = step.spec.default if chosen is None else step.name in chosen
        return (wanted or step.name in enabled) and step.name not in disabled

    running = {step.name for step in filter(runs, offered)}
    named = enabled | (chosen or set())
    steps = filter(runs, offered)
    return [step for step in steps if step.name in named or running.isdisjoint(step.spec.unless)]


def _known(names: Iterable[str], catalog: Catalog) -> set[str]:
    offered = {step.name for step in catalog.steps}
    wanted = canonical_names(names)
    for name in wanted:
        if name not in offered:
            namespace, dot, _ = name.partition(".")
            advice = did_you_mean(name, offered)
            if dot and not any(known.startswith(f"{namespace}.") for known in offered):
                advice = did_you_mean(name, (known for known, _ in catalog.installed))
                advice += f" It may serve another target, or need et-passkit-{namespace}."
            raise PasskitError(
                f"The target {catalog.context.target} has no pass {name!r}.{advice} "
                f"Its passes: {', '.join(sorted(offered))}."
            )
    return set(wanted)
