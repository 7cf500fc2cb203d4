"""Keep the ranges of a program's dynamic sizes through ExecuTorch's traces.

A trace turns each question about a size into a limit on it, and memory is planned for that limit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.backends import mkldnn, nnpack
from torch.export import ExportedProgram
from torch.fx import GraphModule

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine.ops import is_tensor, value
from et_passkit.engine.program import Program
from et_passkit.engine.sizes import is_static
from et_passkit.engine.values import limits_of, symbols_protected
from et_passkit.toolchain.patches import CHECK_DTYPES


@contextmanager
def ranges_kept(*programs: ExportedProgram) -> Iterator[None]:
    """Raises if an input can no longer be as large as it was exported for."""
    dynamic = [
        (node.name, axis, size, limits_of(size, program)[1])
        for program in map(Program, programs)
        for node in filter(is_tensor, program.user_inputs())
        for axis, size in enumerate(value(node).shape)
        if not is_static(size)
    ]
    if not dynamic:
        yield
        return
    # torch would ask for a convolution's sizes, to choose among this machine's libraries.
    with (
        mkldnn.flags(False, None, None, None),
        nnpack.flags(False),
        CHECK_DTYPES.wrapped(_unguarded),
    ):
        yield
    for name, axis, size, most in dynamic:
        if most is not None and (left := limits_of(size)[1]) is not None and left < most:
            raise PasskitError(
                f"Axis {axis} of the input {name} was exported for up to {most}, but tracing has "
                f"limited it to {left}. If this program was lowered before, export it again. Else "
                f"an operator holds only up to there: give max={left}, or a fixed size."
            )


def _unguarded(check: Callable[[GraphModule], None], module: GraphModule) -> None:
    with symbols_protected(Program(module)):
        check(module)
