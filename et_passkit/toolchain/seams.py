"""What a plugin is given to run a plan's passes inside its backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch.export import ExportedProgram
from torch.fx import Node


class Seams(Protocol):
    """The passes of one lowering that belong in ``preprocess``. See `Toolchain.open_seams`."""

    def run(
        self,
        seam: str,
        program: ExportedProgram,
        *,
        kernel: Callable[[Node, Any, Any], Any] | None = None,
        cost: Callable[[ExportedProgram], float] | None = None,
    ) -> bool:
        """Run a seam's passes on a delegate's program, in place. True if they changed it.

        Args:
            kernel: Runs the backend's dialect at this place, as ``PassSpec.kernel`` does.
            cost: The vendor's estimate for a program at this place, which it must not change.
                What a ``tunable`` pass makes is kept only if this falls.
        """
