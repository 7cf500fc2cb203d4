"""`save_plan` and `load_plan`. Neither imports torch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from et_passkit.api.plan import Plan, extras_of, plan, selection_of
from et_passkit.contracts.errors import PasskitError, PasskitWarning
from et_passkit.planning.catalog import catalog
from et_passkit.planning.saved import Choices, SavedData, SavedPlan
from et_passkit.planning.target_options import options_of
from et_passkit.reporting.files import staged

_SETTINGS = ("verify", "on_failure", "reproducers", "observers", "audit")


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write a plan, with the quantizer and the choices of its latest lowering, as TOML."""
    text = plan_text(plan, Path(path))
    with staged(Path(path)) as draft:
        draft.write_text(text, encoding="utf-8")


def plan_text(plan: Plan, path: Path, data: SavedData | None = None) -> str:
    """``path`` is where it will lie, from which the paths in it start."""
    extras, selection = extras_of(plan), selection_of(plan)
    if any(one.context.partitioner is not None for one in (plan, *extras.fallbacks)):
        raise PasskitError(
            "A partitioner cannot be saved. Name the target, and give its target_options."
        )
    if isinstance(choices := extras.latest or extras.loaded or Choices(), str):
        raise PasskitError(choices)
    folder = path.resolve().parent
    saved = SavedPlan(
        *(choices.quantizer, choices.quantized_io, choices.overrides, choices.methods),
        target=plan.target,
        fallbacks=tuple(other.target for other in extras.fallbacks),
        passes=tuple(dict.fromkeys(step.name for step in plan.steps)),
        disable=selection.disable,
        target_options=_with_paths(
            plan.target, dict(plan.context.options), lambda file: relative(Path(file), folder)
        ),
        options={name: dict(options) for name, options in selection.options.items()},
        data=data or SavedData(),
        plugins={step.distribution: step.version for step in plan.steps},
    )
    try:
        return saved.to_toml()
    except (TypeError, ValueError) as error:
        raise PasskitError(
            f"TOML cannot hold one of the passes' options ({error}). Give numbers, text or lists."
        ) from error


def load_plan(path: str | os.PathLike[str], **settings: Any) -> Plan:
    """The plan in a file. `lower` then takes the quantizer and the choices of ``auto`` from it.

    Args:
        settings: `plan`'s ``verify``, ``on_failure``, ``reproducers``, ``observers`` and ``audit``.
    """
    if others := sorted(settings.keys() - set(_SETTINGS)):
        raise PasskitError(f"A saved plan has its own {', '.join(others)}. Edit the file instead.")
    saved = SavedPlan.read(file := Path(path))
    try:
        loaded = plan(
            [saved.target, *saved.fallbacks],
            target_options=_with_paths(saved.target, saved.target_options, file.parent.joinpath),
            only=saved.passes,
            disable=saved.disable,
            options=saved.options,
            **settings,
        )
    except PasskitError as error:
        raise PasskitError(f"The plan {file} does not fit what is installed. {error}") from error
    installed = {step.distribution: step.version for step in loaded.steps}
    for name, version in saved.plugins.items():
        if installed.get(name, version) != version:
            warnings.warn(
                f"The plan {file} was made with {name} {version}, and {installed[name]} is "
                "installed, so the result may differ. Save the plan again if it is good.",
                PasskitWarning,
                stacklevel=2,
            )
    extras_of(loaded).loaded = saved
    return loaded


def relative(file: Path, folder: Path) -> str:
    return Path(os.path.relpath(file.resolve(), folder)).as_posix()


def _with_paths(target: str, options: dict[str, Any], move: Callable[[str], Any]) -> dict[str, Any]:
    paths = {o.name for o in options_of(catalog(target).target).values() if o.kind is Path}
    return {name: move(str(item)) if name in paths else item for name, item in options.items()}
