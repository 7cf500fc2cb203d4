"""Find the vendor's `Toolchain` for a plan, so that every entrance takes the same steps."""

from __future__ import annotations

from typing import Any

from et_passkit.api.plan import Plan, pipeline_of
from et_passkit.contracts.spec import resolve
from et_passkit.engine import internals
from et_passkit.toolchain import Toolchain


def toolchain_of(plan: Plan) -> Toolchain:
    catalog = pipeline_of(plan).catalog
    catalog.require_toolchain()
    return resolve(catalog.target.toolchain)(plan.context)


def toolchain_for(plan: Plan, partitioner: Any) -> Toolchain:
    """The plan's toolchain if the partitioner is its vendor's, else one that adds nothing."""
    target = pipeline_of(plan).catalog.target
    is_its_own = target.claims(partitioner) or not target.partitioners
    return toolchain_of(plan) if is_its_own and not target.missing() else Toolchain(plan.context)


def as_pass_list(passes: Any) -> list[Any]:
    """Any form that ``EdgeProgramManager.transform`` takes for one method, as a list."""
    if internals.is_program_pass_manager(passes):
        return passes.passes * passes.steps
    return [passes] if callable(passes) else list(passes or ())
