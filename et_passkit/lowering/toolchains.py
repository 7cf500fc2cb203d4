"""Find the vendor's `Toolchain` for a plan, so that every entrance takes the same steps."""

from __future__ import annotations

from typing import Any

from et_passkit.contracts.spec import resolve
from et_passkit.engine import internals
from et_passkit.planning.schedule import Schedule
from et_passkit.planning.targets import unwrapped
from et_passkit.toolchain.base import Toolchain


def toolchain_of(schedule: Schedule) -> Toolchain:
    schedule.catalog.require_toolchain()
    return resolve(schedule.catalog.target.toolchain)(schedule.catalog.context)


def toolchain_for(schedule: Schedule, partitioner: Any) -> Toolchain:
    """The target's toolchain if the partitioner is its vendor's, else one that adds nothing."""
    target = schedule.catalog.target
    is_its_own = target.claims(unwrapped(partitioner)) or not target.partitioners
    is_usable = is_its_own and not target.missing()
    return toolchain_of(schedule) if is_usable else Toolchain(schedule.catalog.context)


def as_pass_list(passes: Any) -> list[Any]:
    """Any form that ``EdgeProgramManager.transform`` takes for one method, as a list."""
    if internals.is_program_pass_manager(passes):
        return passes.passes * passes.steps
    return [passes] if callable(passes) else list(passes or ())
