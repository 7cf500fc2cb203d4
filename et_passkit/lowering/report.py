"""`Report`: the collected records, and the page that is drawn from them."""

from __future__ import annotations

from dataclasses import dataclass, field

from et_passkit.reporting.report import ReportData


@dataclass
class Report(ReportData):
    """What each pass did, what the result costs, and how accurate it is."""

    methods: dict[str, Report] = field(default_factory=dict)  # type: ignore[assignment]

    def to_html(self, title: str = "") -> str:
        """One self-contained page."""
        from et_passkit.page import render  # Jinja would double the time of a plan.

        return render(self, title)

    def to_header(self, name: str = "model") -> str:
        """A C header for the program that `to_executorch` made. ``name`` begins each macro.

        With several methods, a method's name follows, as in ``MODEL_DECODE_INPUT_COUNT``. Outputs
        have the runtime's numbers, so the inputs that the model writes to come first.

        Macros:
            PTE_BYTES, TARGET: The file's size, and what it was built for.
            ALIGNMENT: 16. The ``.pte``, the arena and the scratch must each start at a multiple of
                it.
            ARENA_BYTES: What ExecuTorch plans for all methods: ports, state and the CPU's tensors.
            SCRATCH_BYTES: The most that a delegate or a kernel takes from the temporary allocator.
                It is never 0.
            RUNTIME_BYTES: A bound on the runtime's own structures, for the method allocator.
            USES_HEAP: 1 if a backend allocates memory of its own, which none of these sizes count.
            KERNELS, BACKENDS: What to link.
            BUFFER_COUNT, BUFFER0_*: A method's planned buffers. Each has ``BYTES``, an ``OFFSET``
                in the arena, and ``IS_SHARED`` if other methods must get the same memory.
            INPUT_COUNT, INPUT0_*: Each has ``NAME``, ``TYPE``, ``ELEMENTS``, ``RANK``, ``SHAPE``
                and ``DIM_ORDER``. Codes add ``SCALE``, ``ZERO_POINT``, ``MIN`` and ``MAX``, and
                state adds ``FED_BY_OUTPUT``. With dynamic sizes, ``SHAPE`` is the example's, and
                ``ELEMENTS`` is that of ``MAX_SHAPE``.
            OUTPUT_COUNT, OUTPUT0_*: The same. An input that was written to has its position in
                ``IS_INPUT``.
        """
        from et_passkit.page.header import header

        return header(self, name)
