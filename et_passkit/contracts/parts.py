"""The named parts that any package may add to any target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Literal, get_args

from et_passkit.contracts.errors import PasskitError, unknown
from et_passkit.contracts.spec import AUTO, FLOAT, INT8, Lazy, canonical, canonical_names

Kind = Literal["preset", "simulator", "cost_model", "reader", "metric", "loader"]
KINDS: tuple[Kind, ...] = get_args(Kind)
CALIBRATE_MASKS, ROUND_WEIGHTS = "core.calibrate_masks", "core.round_weights"
COARSEN_WEIGHTS = "core.coarsen_weights"
_REFINING = ("core.leave_headroom", "core.fit_biases", ROUND_WEIGHTS)
_REMEDIES = "core.widen_state", "core.equalize_channels", "core.fit_ranges", "core.correct_biases"
_FOR_INT8 = "core.separate_outputs", "core.keep_bytes", *_REMEDIES


@dataclass(frozen=True)
class Part:
    """A simulator, a cost model, a reader, a metric or a loader, which users choose by name.

    Attributes:
        factory: ``factory(context)`` gives a `DelegateSimulator` or `ProgramSimulator`, a
            `CostModel`, a `Reader`, a `Metric` or a `Loader`. Such a class will do.
        summary: One line for listings.
        targets: The targets served. The default is the plugin's own; ``core`` serves them all.
    """

    kind: Kind
    name: str
    factory: Lazy
    summary: str = ""
    _: KW_ONLY
    targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS[1:]:
            raise unknown("Part", "kind", self.kind, KINDS[1:])
        object.__setattr__(self, "name", canonical(self.name))


@dataclass(frozen=True)
class Preset:
    """One way to quantize for a target, which users name in ``quantizer`` and ``overrides``.

    Attributes:
        summary: One line for listings.
        passes: Passes that the preset needs. `lower` adds them to a plan unless they are disabled.
        options: Options by pass name, where the user has set none.
        quantizes: False for a preset that leaves the graph in float, such as half precision.
        quantizer: ``quantizer(context, is_wanted)`` gives a PT2E quantizer that annotates the
            nodes for which ``is_wanted(node)`` holds. Without it, the `Toolchain` is asked.
        targets: As for a `Part`.
    """

    kind: ClassVar[Kind] = "preset"

    name: str
    summary: str
    _: KW_ONLY
    passes: Sequence[str] = ()
    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    quantizes: bool = True
    quantizer: Lazy | None = None
    targets: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", canonical(self.name))
        object.__setattr__(self, "passes", canonical_names(self.passes))
        if self.name in ("", FLOAT, AUTO):
            raise PasskitError(f"A preset cannot be called {self.name!r}. Name it like 'a16w8'.")

    @property
    def all_passes(self) -> tuple[str, ...]:
        """Its own, and the host's that go with any quantizer, with int8 or with the others."""
        ours = (
            CALIBRATE_MASKS,
            "core.tie_feedback",
            *(_FOR_INT8 if self.name == INT8 else _REFINING),
        )
        return *self.passes, *ours * self.quantizes


VENDORS_INT8 = Preset(INT8, "The vendor's own 8-bit quantizer")
RUNTIME = Part("simulator", "runtime", "et_passkit:RuntimeSimulator", "The ExecuTorch runtime")
