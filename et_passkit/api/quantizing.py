"""Read `lower`'s ``quantizer`` and ``overrides``, and say afterwards what became of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from et_passkit.api.plan import Plan, pipeline_of
from et_passkit.contracts.errors import PasskitError, PasskitWarning
from et_passkit.contracts.spec import AUTO, FLOAT
from et_passkit.engine.program import Program
from et_passkit.planning.presets import preset_name, presets_of
from et_passkit.precision.explaining import overridden
from et_passkit.quantization.calibration import Call, calibration_calls, copied
from et_passkit.quantization.overrides import Overrides
from et_passkit.quantization.scheme import Scheme
from et_passkit.reporting.quantization import Quantization

_HELD_OUT = 4  # One calibration batch in so many stands in for missing validation data.
_USERS_FRAME = 5


def quantizer_name(given: dict[str, Any], plan: Plan, has_mix: bool = False) -> str | None:
    """None for a Quantizer, and for no quantizer. ``given`` holds `lower`'s own options."""
    quantizer, overrides = given["quantizer"], given["overrides"]
    if quantizer is None and not overrides and given["calibration"] is not None:
        raise PasskitError("calibration has no use without a quantizer. Add quantizer='int8'.")
    if not isinstance(quantizer, str):
        if quantizer is not None and overrides:
            raise PasskitError(
                "overrides choose among presets, and a Quantizer has none. Name a preset, as in "
                "quantizer='int8', or configure the Quantizer itself."
            )
        return FLOAT if overrides else None
    name = preset_name(quantizer, pipeline_of(plan).catalog, also=[AUTO])
    if name == AUTO and given["min_sqnr_db"] is None and not has_mix:
        raise PasskitError("quantizer='auto' needs a budget. Add one, such as min_sqnr_db=20.")
    return name


def scheme_of(name: str, overrides: Any, program: ExportedProgram, plan: Plan) -> Scheme:
    catalog = pipeline_of(plan).catalog
    return Scheme(presets_of(catalog), name, Overrides.read(overrides, Program(program), catalog))


def data_for_search(
    program: ExportedProgram, example: Call, calibration: Iterable[Any] | None, validation: Any
) -> tuple[list[Call], Any]:
    """A search goes through its data many times, and must not judge on what it has fitted."""
    calls = list(map(copied, calibration_calls(program, example, calibration)))
    if validation is not None:
        return calls, validation
    if len(calls) == 1:
        warnings.warn(
            "'auto' has one batch to calibrate on and to judge by, so other inputs will fare "
            "worse. Give calibration= and validation=.",
            PasskitWarning,
            stacklevel=_USERS_FRAME,
        )
        return calls, calls
    return without_held_out(calls), calls[1::_HELD_OUT]


def without_held_out(calls: list[Call]) -> list[Call]:
    return [call for k, call in enumerate(calls) if k % _HELD_OUT != 1]


def with_overrides(
    account: Quantization, scheme: Scheme, rewritten: ExportedProgram
) -> Quantization:
    found = overridden(Program(rewritten), scheme.overrides)
    for override in (override for override, choices in found.items() if not choices):
        warnings.warn(
            f"The override {override.key!r} has no effect: a pass has folded its layers into "
            "others, or another override decides them. Name the module that holds them now.",
            PasskitWarning,
            stacklevel=_USERS_FRAME,
        )
    return replace(account, choices=(*(c for own in found.values() for c in own), *account.choices))
