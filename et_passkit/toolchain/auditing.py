"""What a plugin is given to make its backend's own passes visible."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.internal import Internal
from et_passkit.contracts.spec import Scope, Stage


class Auditor(Protocol):
    """Verifies passes that run in a backend's own pass managers. See `Toolchain.audit`."""

    def wrap(self, internal: Internal, around: Callable[..., Any]) -> None:
        """`Internal.wrapped`, until the lowering ends."""

    def intercept(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Until the lowering ends, ``owner.name(*args)`` calls ``around(original, *args)``.

        ``owner`` is a class or a module. Other threads go on calling the original.
        """

    def interleave(
        self,
        passes: Sequence[Any],
        stage: Stage,
        scope: Scope = "program",
        *,
        program: ExportedProgram | None = None,
        takes_programs: bool = False,
        can_roll_back: bool = True,
        kernel: Callable[[Node, Any, Any], Any] | None = None,
    ) -> list[Any]:
        """The passes, with a checkpoint before and after each, for a pass manager to run.

        Args:
            program: The one whose graph module the passes are given, which holds the weights. A
                manager may instead set the checkpoints' ``exported_program``.
            takes_programs: The manager is an ``ExportedProgramPassManager``.
            can_roll_back: False if the backend needs the passes, or ignores what they return.
            kernel: Runs the backend's dialect, as ``PassSpec.kernel`` does.
        """
