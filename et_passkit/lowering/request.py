"""Every choice of one lowering, typed and frozen. The model and its data stand beside it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import TYPE_CHECKING, Any

from et_passkit.contracts.errors import PasskitError
from et_passkit.contracts.spec import AUTO, FLOAT, INT8
from et_passkit.planning.saved import SavedMix
from et_passkit.planning.schedule import Schedule
from et_passkit.search.limits import read_limits

if TYPE_CHECKING:
    from executorch.exir import EdgeCompileConfig


@dataclass(frozen=True)
class Request:
    """Most fields are the arguments of `lower`.

    Attributes:
        targets: The first quantizes and serialises. The others are offered what it leaves.
        quantizer: A preset's name, ``auto``, a PT2E quantizer, or None.
        mix: What ``auto`` has chosen. Without one, it searches.
        estimates: Ask the cost model even if that is not cheap.
        is_trial: It is made to be measured, not shipped. So it may calibrate on the example, and a
            wrong result is reported and not refused.
        partitioners: For the drop-in, the object that ExecuTorch is to call for each target.
        transform_passes: For the drop-in, the user's edge passes.
        is_drop_in: All methods go through one call of ExecuTorch's, and are serialised its way.
        methods: The requests of those methods that have choices of their own.
    """

    targets: tuple[Schedule, ...] = ()
    quantizer: Any = None
    overrides: Mapping[str | type, str] | None = None
    mix: SavedMix | None = None
    min_sqnr_db: float | None = None
    limits: Any = None
    metrics: Any = None
    simulator: str | None = None
    cost_model: str | None = None
    estimates: bool = False
    is_trial: bool = False
    quantized_io: bool | None = None
    camera: bool | None = None
    compile_config: EdgeCompileConfig | None = None
    constant_methods: Mapping[str, Any] | None = None
    generate_etrecord: bool = False
    partitioners: Sequence[Any] = ()
    transform_passes: Sequence[Any] = ()
    is_drop_in: bool = False
    methods: Mapping[str, Request] = field(default_factory=dict)

    def of(self, method: str) -> Request:
        return self.methods.get(method, self)

    def changed(self, **changes: Any) -> Request:
        """For every method."""
        methods = {name: replace(own, **changes) for name, own in self.methods.items()}
        return replace(self, **changes, methods=methods)

    @property
    def preset(self) -> str | None:
        """That of the layers which have no other. None for a Quantizer, and for plain float."""
        if self.quantizer == AUTO:
            return self.mix.preset if self.mix else INT8
        if self.quantizer is None and self.overrides:
            return FLOAT
        return self.quantizer if isinstance(self.quantizer, str) else None

    @property
    def has_limits(self) -> bool:
        """Whether the user has said what accuracy will do."""
        return self.min_sqnr_db is not None or bool(self.limits)

    @property
    def searches(self) -> bool:
        return self.quantizer == AUTO and self.mix is None

    def checked(self) -> Request:
        """One method's, with the preset as the target spells it. This needs no torch."""
        parts, minimum = self.targets[0].catalog.parts, self.min_sqnr_db
        for target in self.targets:
            target.catalog.require_toolchain()
        parts.find("simulator", self.simulator)
        parts.find("cost_model", self.cost_model)
        read_limits(self.limits)
        if minimum is not None and not (isinstance(minimum, Real) and math.isfinite(minimum)):
            raise PasskitError(
                f"min_sqnr_db is {minimum!r}. Give a number of decibels, such as 20."
            )
        if not isinstance(self.quantizer, str):
            if self.quantizer is not None and self.overrides:
                raise PasskitError(
                    "overrides choose among presets, and a Quantizer has none. Name a preset, as "
                    "in quantizer='int8', or configure the Quantizer itself."
                )
            return replace(self, mix=None)
        name = parts.preset_name(self.quantizer, may_be_auto=True)
        if name == AUTO and not self.has_limits and self.mix is None:
            raise PasskitError(
                "The quantizer 'auto' needs a budget. Add one, such as min_sqnr_db=20 or "
                "limits={'top1': 'float-1%'}, or --min-sqnr 20 or --limit on the command line."
            )
        return replace(self, quantizer=name, mix=self.mix if name == AUTO else None)
