"""What firmware must know of a lowered program, and where its time goes, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from et_passkit.reporting.records import Location
from et_passkit.reporting.tables import amount, format_table

_ROWS_SHOWN = 8  # So that a report stays on one screen. The JSON and the page have them all.
ALIGNMENT = 16
"""Of the ``.pte``, the arena and the scratch. ExecuTorch plans tensors to it, and NPUs need it."""


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


@dataclass(frozen=True)
class Port:
    """An input or an output. With a scale, a code stands for ``(code - zero_point) * scale``.

    Attributes:
        dtype: As torch spells it, such as ``"int8"``. For what is no tensor, its Python type.
        shape: Of a dynamic size, the example's.
        dim_order: The axes as they lie in memory, outermost first.
        max_shape: If a size is dynamic, the most that each can be, or None where it has no bound.
        fed_by: For an input of state, the position of the output that it gets in the next call.
    """

    name: str
    dtype: str
    shape: tuple[int, ...] = ()
    dim_order: tuple[int, ...] = ()
    scale: float | None = None
    zero_point: int | None = None
    quant_min: int | None = None
    quant_max: int | None = None
    max_shape: tuple[int | None, ...] = ()
    fed_by: int | None = None

    def __str__(self) -> str:
        parts = [f"{self.name}: {self.dtype}{list(self.shape)}"]
        if self.max_shape:
            parts.append(f"up to {list(self.max_shape)}")
        if list(self.dim_order) != sorted(self.dim_order):
            parts.append(f"dim order {list(self.dim_order)}")
        if self.scale is not None:
            parts.append(f"scale {self.scale:.6g}, zero point {self.zero_point}")
        if self.fed_by is not None:
            parts.append(f"fed by output {self.fed_by}")
        return ", ".join(parts)


@dataclass(frozen=True)
class IO:
    """A method's flat inputs and outputs.

    Attributes:
        written: The positions of the inputs that the model writes to.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    written: tuple[int, ...] = ()

    @property
    def runtime_outputs(self) -> tuple[Port, ...]:
        """As the runtime numbers them: the inputs that were written to come first."""
        return (*(self.inputs[position] for position in self.written), *self.outputs)

    @property
    def is_quantized(self) -> bool:
        return any(port.scale is not None for port in (*self.inputs, *self.outputs))

    def __str__(self) -> str:
        sides = ("input", self.inputs), ("output", self.outputs)
        return "\n".join(f"{side} {port}" for side, ports in sides for port in ports)


@dataclass(frozen=True)
class PlannedBuffer:
    """Memory in which ExecuTorch has placed a method's tensors. Sizes are in bytes.

    Attributes:
        offset: A place for it in one arena for all methods.
        is_shared: It holds state that methods share, so all must be given the same memory for it.
    """

    size: int
    offset: int
    is_shared: bool = False


@dataclass(frozen=True)
class BuildNeeds:
    """What a vendor adds to the header.

    Attributes:
        macros: Numbers and texts, by their names without the model's.
        conditions: Preprocessor expressions that must hold, each with the error if it does not.
    """

    macros: Mapping[str, int | str] = field(default_factory=dict)
    conditions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Firmware:
    """What it takes to load all methods of a ``.pte`` at once.

    Attributes:
        arena_bytes: For the tensors that ExecuTorch plans: ports, state and the CPU's own.
        scratch_bytes: The most that a delegate or a kernel takes from the temporary allocator.
        kernels: The operators to link, as the runtime names them.
        buffers: Each method's parts of the arena, in the runtime's order.
        runtime_bytes: A bound on the runtime's own structures, by the bits of a pointer.
        on_heap: The backends that also allocate memory of their own, which nothing here counts.
        macros: Of the vendors' `BuildNeeds`, as are the ``conditions``.
    """

    pte_bytes: int
    arena_bytes: int
    scratch_bytes: int
    kernels: tuple[str, ...]
    backends: tuple[str, ...]
    buffers: dict[str, tuple[PlannedBuffer, ...]] = field(default_factory=dict)
    runtime_bytes: dict[int, int] = field(default_factory=dict)
    on_heap: tuple[str, ...] = ()
    macros: dict[str, int | str] = field(default_factory=dict)
    conditions: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        sizes = f".pte {self.pte_bytes:,} bytes, arena {self.arena_bytes:,}"
        others = f", scratch {self.scratch_bytes:,}" + ", and a heap" * bool(self.on_heap)
        return f"{sizes}{others}; link {', '.join((*self.backends, *self.kernels)) or 'nothing'}"


@dataclass(frozen=True)
class ProfileRow:
    """The part of the vendor's estimate that one line of the model causes in one module.

    Attributes:
        location: None for what could not be traced.
        bound: ``"compute"`` or ``"memory"`` for most of it, if the vendor says.
    """

    location: Location | None
    module: str
    operators: tuple[str, ...]
    estimate: float
    bound: str = ""


def profile_text(rows: Sequence[ProfileRow], unit: str) -> str:
    total = sum(row.estimate for row in rows)
    cells = (
        (
            *(amount(row.estimate), f"{row.estimate / total:.0%}", row.bound),
            *(row.location or "untraced", row.module, " ".join(row.operators)),
        )
        for row in rows[:_ROWS_SHOWN]
    )
    table = format_table((unit, "share", "bound by", "line", "module", "operators"), cells)
    rest = len(rows) - _ROWS_SHOWN
    return table + f"\nand {rest} more, in the page and the JSON" * (rest > 0)
