"""Several methods in one program: split `lower`'s arguments, and join what comes of them."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from executorch.exir import EdgeProgramManager

from et_passkit.api.plan import Plan
from et_passkit.api.report import Report
from et_passkit.api.results import RESULTS, Result
from et_passkit.contracts.errors import PasskitError, PasskitWarning, did_you_mean
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.program import Program
from et_passkit.reporting.records import Cost

_USERS_FRAME = 5
_BY_METHOD = ("calibration", "validation", "dynamic_shapes")
_PERHAPS_BY_METHOD = ("quantizer", "overrides", "min_sqnr_db", "metrics")


def require_distinct(names: Iterable[str], given: dict[str, Any]) -> None:
    if taken := [name for name in names if name in (given["constant_methods"] or {})]:
        raise PasskitError(f"{taken[0]} is both a method and a constant method. Rename one.")


def by_method(
    models: Mapping[str, Any], inputs: Any, given: dict[str, Any]
) -> dict[str, tuple[Any, Any, dict[str, Any]]]:
    """Each method's model, inputs and options. A method that an option leaves out has none."""
    names = list(models)
    if not names or not all(isinstance(name, str) and name for name in names):
        raise PasskitError(f"The methods are {names}. Give models by name, as in {{'encode': a}}.")
    if given["generate_etrecord"]:
        raise PasskitError("An ETRecord is kept for one method. Lower that one alone.")
    split = {"inputs": inputs} | {key: given[key] for key in _BY_METHOD}
    split = {key: item for key, item in split.items() if item is not None and item is not False}
    for key, item in split.items():
        if not isinstance(item, Mapping):
            raise PasskitError(
                f"For several methods, {key} is a dictionary whose keys are {', '.join(names)}."
            )
    split |= {key: given[key] for key in _PERHAPS_BY_METHOD if _is_by_method(key, given[key])}
    for key, item in split.items():
        for unknown in item.keys() - set(names):
            raise PasskitError(
                f"{key} names the method {unknown!r}.{did_you_mean(str(unknown), names)} "
                f"The methods are {', '.join(names)}."
            )
    own = {name: {key: item.get(name) for key, item in split.items()} for name in names}
    shared = given | {"constant_methods": None}  # They are added when the methods are joined.
    return {n: (models[n], own[n].pop("inputs", None), shared | own[n]) for n in names}


def _is_by_method(key: str, item: Any) -> bool:
    """Overrides and metrics are dictionaries themselves."""
    if not isinstance(item, Mapping) or key not in ("overrides", "metrics"):
        return isinstance(item, Mapping)
    return bool(item) and all(isinstance(inner, Mapping) for inner in item.values())


def joined(
    edges: Mapping[str, EdgeProgramManager], constant_methods: Mapping[str, Any] | None, plan: Plan
) -> EdgeProgramManager:
    programs = {name: edge.exported_program() for name, edge in edges.items()}
    config = next(iter(edges.values())).compile_config
    unchecked = replace(config, _check_ir_validity=False)  # Each was checked as it was lowered.
    edge = EdgeProgramManager(programs, dict(constant_methods or {}), unchecked)
    kept = {name: RESULTS[one].methods["forward"] for name, one in edges.items()}
    RESULTS[edge] = Result(plan, kept)
    _warn_of_shared_state({name: Program(method.model) for name, method in kept.items()})
    return edge


def _warn_of_shared_state(models: Mapping[str, Program]) -> None:
    """Each method gets its own copy of a buffer, so the program would differ from the model."""
    read = {
        name: {
            model.stored(node).data_ptr(): model.state_name(node)
            for node in weight_nodes(model)
            if node.users
        }
        for name, model in models.items()
    }
    written = {
        name: [n for n in weight_nodes(model) if model.state_name(n) in model.mutated]
        for name, model in models.items()
    }
    for writer, reader in itertools.permutations(models, 2):
        addresses = (models[writer].stored(node).data_ptr() for node in written[writer])
        if shared := next(filter(None, map(read[reader].get, addresses)), None):
            warnings.warn(
                f"{writer} changes the buffer {shared}, and {reader} will not see that: methods "
                "share no state. Return the value from one, and give it to the other as an input.",
                PasskitWarning,
                stacklevel=_USERS_FRAME,
            )
            return


def add_method(report: Report, name: str, own: Report) -> None:
    """The passes go to the whole program's report, which sums up all methods so far."""
    report.passes += own.passes
    report.on_cpu += own.on_cpu
    report.methods[name] = replace(own, passes=[])
    reports = report.methods.values()
    measured = [one.accuracy for one in reports if one.accuracy]
    report.accuracy = min(measured, key=lambda accuracy: accuracy.sqnr_db, default=None)
    report.unmeasured = next((one.unmeasured for one in reports if one.unmeasured), "")
    if costs := [one.cost for one in reports if one.cost]:
        estimated = [cost for cost in costs if cost.estimate is not None]
        report.cost = Cost(
            delegates=sum(cost.delegates for cost in costs),
            cpu_operators=sum(cost.cpu_operators for cost in costs),
            estimate=sum(cost.estimate or 0 for cost in estimated) if estimated else None,
            unit=estimated[0].unit if estimated else "",
            sram_kib=max((c.sram_kib for c in costs if c.sram_kib is not None), default=None),
            sqnr_db=report.accuracy.sqnr_db if report.accuracy else None,
        )
