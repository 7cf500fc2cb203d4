"""`save_plan` and `load_plan`. Neither imports torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from et_passkit.api.plan import Plan, journal_of, loaded_of, plan, targets_of
from et_passkit.contracts.errors import PasskitError, warn
from et_passkit.planning.catalog import catalog
from et_passkit.planning.saved import SavedPlan
from et_passkit.planning.selection import Selection
from et_passkit.planning.target_options import options_of
from et_passkit.reporting.files import staged

_SETTINGS = ("verify", "on_failure", "reproducers", "observers", "audit")


def save_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write a plan, with the quantizer and the choices of its latest lowering, as TOML.

    Keys:
        format, version: What kind of file it is.
        target, fallbacks, target_options: As for `plan`. Paths start from the file's folder.
        passes, disable, options: As `plan`'s ``only``, ``disable`` and ``options``. Without
            ``passes``, the defaults run.
        quantizer, overrides, quantized_io, camera, simulator, cost_model: As for `lower`, where
            what you give wins.
        methods.NAME: The ``inputs`` and the number of ``weights`` that it was made for. Another
            model is refused, unless you remove them. Its ``feedback``, as pairs.
        methods.NAME.mix: The ``preset`` that ``auto`` chose, the ``layers`` that have another, and
            ``weight_levels``. With ``holds_out``, every fourth calibration batch is left out, as in
            the search.
        data: The paths of the ``calibration`` data, their ``reader`` and ``reader_options``.
        plugins: Their versions. Another version gives a warning.
    """
    text = plan_text(plan, Path(path))
    with staged(Path(path)) as draft:
        draft.write_text(text, encoding="utf-8")


def plan_text(plan: Plan, path: Path) -> str:
    """``path`` is where it will lie, from which the paths in it start."""
    first, *fallbacks = targets = targets_of(plan)
    if any(one.catalog.context.partitioner is not None for one in targets):
        raise PasskitError(
            "A partitioner cannot be saved. Name the target, and give its target_options."
        )
    choices = journal_of(plan).saved or loaded_of(plan) or SavedPlan(target=plan.target)
    if isinstance(choices, str):
        raise PasskitError(choices)
    selection, move = first.selection or Selection(), partial(_relative, path.resolve().parent)
    saved = replace(
        choices,
        fallbacks=tuple(other.catalog.name for other in fallbacks),
        passes=tuple(dict.fromkeys(step.name for step in plan.steps)),
        disable=selection.disable,
        target_options=_with_paths(plan.target, dict(plan.context.options), move),
        options={name: dict(options) for name, options in selection.options.items()},
        data=choices.data.moved(move),
        plugins={step.distribution: step.version for step in plan.steps},
    )
    try:
        return saved.to_toml()
    except (TypeError, ValueError) as error:
        raise PasskitError(
            f"TOML cannot hold one of the passes' options ({error}). Give numbers, text or lists."
        ) from error


def load_plan(path: str | os.PathLike[str], **settings: Any) -> Plan:
    """The plan in a file. `lower` then takes its quantizer, its choices and its data.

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
            options=_surviving_options(saved),
            **settings,
        )
    except PasskitError as error:
        raise PasskitError(f"The plan {file} does not fit what is installed. {error}") from error
    installed = {step.distribution: step.version for step in loaded.steps}
    for name, version in saved.plugins.items():
        if installed.get(name, version) != version:
            warn(
                f"The plan {file} was made with {name} {version}, and {installed[name]} is "
                "installed, so the result may differ. Save the plan again if it is good."
            )
    data = saved.data.moved(file.resolve().parent.joinpath)
    return Plan(targets_of(loaded), replace(saved, data=data))


def _surviving_options(saved: SavedPlan) -> dict[str, dict[str, Any]]:
    """Without those that a pass has dropped since the version that the plan was made with."""
    options = dict(saved.options)
    for step in catalog(saved.target).installed.values() if options else ():
        if (
            step.name in options
            and saved.plugins.get(step.distribution, step.version) != step.version
        ):
            options[step.name] = {
                k: v for k, v in options[step.name].items() if k in step.spec.options
            }
    return options


def _relative(folder: Path, file: str) -> str:
    return Path(os.path.relpath(Path(file).resolve(), folder)).as_posix()


def _with_paths(target: str, options: dict[str, Any], move: Callable[[str], Any]) -> dict[str, Any]:
    paths = {o.name for o in options_of(catalog(target).target).values() if o.kind is Path}
    return {name: move(str(item)) if name in paths else item for name, item in options.items()}
