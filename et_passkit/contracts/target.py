"""How a plugin describes its own target."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from et_passkit.contracts.parts import Preset
from et_passkit.contracts.spec import Lazy


@dataclass(frozen=True)
class Option:
    """A setting of the board or its compiler, which users give in ``target_options``.

    Attributes:
        summary: One line for listings.
        kind: ``str``, ``int``, ``float``, ``bool``, ``list`` of words, or ``pathlib.Path``.
        choices: The values allowed, if they are few.
    """

    name: str
    summary: str
    _: KW_ONLY
    kind: type = str
    choices: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Target:
    """What a plugin knows about the target that is named after its entry point.

    Attributes:
        chips: The names allowed after the colon in ``"target:chip"``.
        partitioners: Dotted names of the partitioner classes claimed, subclasses included.
        chip_of: Reads the chip from a claimed partitioner; may give None.
        toolchain: A `Toolchain` subclass, for `lower`.
        missing: Says what the toolchain lacks here and how to get it, or gives None. It must not
            import torch.
        presets: Those that every chip has. Return the others from ``declare_parts``.
        wide_preset: The one, or ``"float"``, that ``auto`` gives to layers which int8 harms.
        widens_results: A linear layer or convolution in int8 gives a wide result if all its
            `readers` are wide.
        seams: The places in the backend's ``preprocess`` at which `Toolchain.open_seams` runs
            passes, in order. At the first, a delegate is still in the edge dialect.
        options: What users may set in ``target_options``. Hooks find them in `Context.options`.
        check_options: For what `Option` cannot say. From a context it gives the options as they
            are to be recorded, or raises `PasskitError`. It must not import torch.
        has_dynamic_shapes: The backend takes inputs of varying size, so a loader may give it those.
    """

    chips: Sequence[str] = ()
    partitioners: Sequence[str] = ()
    chip_of: Lazy | None = None
    toolchain: Lazy = "et_passkit:Toolchain"
    missing: Callable[[], str | None] = lambda: None
    presets: Sequence[Preset] = ()
    wide_preset: str | None = None
    widens_results: bool = False
    seams: Sequence[str] = ()
    options: Sequence[Option] = ()
    check_options: Lazy | None = None
    has_dynamic_shapes: bool = False

    def distance_to(self, partitioner: object) -> int | None:
        """How far up a partitioner's ancestry the first claimed class is, if there is one."""
        ancestry = (f"{cls.__module__}.{cls.__qualname__}" for cls in type(partitioner).__mro__)
        return next((k for k, name in enumerate(ancestry) if name in self.partitioners), None)

    def claims(self, partitioner: object) -> bool:
        return self.distance_to(partitioner) is not None
