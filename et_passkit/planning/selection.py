"""Choose among a catalog's passes, as the user asks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from et_passkit.contracts.errors import PasskitError, did_you_mean
from et_passkit.contracts.spec import canonical, canonical_names
from et_passkit.contracts.step import Step
from et_passkit.planning.catalog import Catalog, with_options


def select(
    catalog: Catalog,
    only: Iterable[str] | None,
    enable: Iterable[str],
    disable: Iterable[str],
    options: Mapping[str, Mapping[str, Any]],
) -> list[Step]:
    """The steps that run, with their options set. The arguments are those of `plan`."""
    enabled, disabled = _known(enable, catalog), _known(disable, catalog)
    if both := enabled & disabled:
        raise PasskitError(
            f"{', '.join(sorted(both))} is both enabled and disabled. Name it only once."
        )
    chosen = None if only is None else _known(only, catalog)
    options = {canonical(name): values for name, values in options.items()}
    _known(options, catalog)

    def runs(step: Step) -> bool:
        wanted = step.spec.default if chosen is None else step.name in chosen
        return (wanted or step.name in enabled) and step.name not in disabled

    running = {step.name for step in filter(runs, catalog.steps)}
    named = enabled | (chosen or set())
    return [
        with_options(step, options.get(step.name, {}))
        for step in filter(runs, catalog.steps)
        if step.name in named or running.isdisjoint(step.spec.unless)
    ]


def _known(names: Iterable[str], catalog: Catalog) -> set[str]:
    offered = {step.name for step in catalog.steps}
    wanted = canonical_names(names)
    for name in wanted:
        if name not in offered:
            namespace, dot, _ = name.partition(".")
            advice = did_you_mean(name, offered)
            if dot and not any(known.startswith(f"{namespace}.") for known in offered):
                advice += f" It may serve another target, or need et-passkit-{namespace}."
            raise PasskitError(
                f"The target {catalog.context.target} has no pass {name!r}.{advice} "
                f"Its passes: {', '.join(sorted(offered))}."
            )
    return set(wanted)
