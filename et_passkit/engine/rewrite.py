"""The two kinds of pass that the engine runs in place: `Rewrite` and `GraphPass`."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import ClassVar, Generic, TypeVar

from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.engine import forks, internals, values
from et_passkit.engine.branches import bodies, graph_modules
from et_passkit.engine.editor import Editor, Permissions
from et_passkit.engine.ops import written_as
from et_passkit.engine.program import Program
from et_passkit.engine.provenance import locate
from et_passkit.engine.refusals import ProtectedNodeError, Refusal, require
from et_passkit.reporting.records import Remark

Match = TypeVar("Match")
_MOST_SWEEPS = 100  # Only to end a rewrite that matches its own result. Most need three.


class Draft:
    """The program that a pass works on. It is copied when the pass first wants to change it."""

    def __init__(
        self,
        program: Program,
        permissions: Permissions | None = None,
        refused: Mapping[str, str] | None = None,
    ) -> None:
        """``refused`` gives the reason for each anchor, by name, at which no rewrite may start."""
        self.program = self._original = program
        self.rewrites = 0
        self._anchors: list[str] = []
        self.remarks: list[Remark] = []
        self._permissions = permissions
        self._refused = refused or {}

    def open(self) -> bool:
        """Make `program` a private copy. True if it was made now: older nodes are not its own."""
        if self.program is not self._original:
            return False
        self.program = forks.fork(self._original)
        return True

    def editor(self, node: Node) -> Editor:
        """An editor that adds nodes before ``node``. Call `open` first."""
        assert self.program is not self._original, "call open() first"
        return Editor(self.program, node, self._mode, self._permissions)

    def remark(self, node: Node, text: str) -> None:
        """Add a remark to the report, at the node's source line."""
        self.remarks.append(Remark(node.name, written_as(node), text, locate(node)))

    @functools.cached_property
    def _mode(self) -> internals.FakeTensorMode:
        return values.fake_mode(self.program)


class GraphPass(ABC):
    """A pass that needs to see the whole graph at once."""

    @abstractmethod
    def run(self, draft: Draft) -> None:
        """Edit the program after ``draft.open()``. Counting ``draft.rewrites`` is optional."""


class Rewrite(GraphPass, Generic[Match]):
    """A local rewrite in three parts. It is applied in every graph until nothing matches.

    Attributes:
        anchors: The `op_name`s at which a match can start.
        verb: Completes remarks, as in "conv2d at model.py:41 not *fused*".
    """

    anchors: ClassVar[Collection[str]]
    verb: ClassVar[str] = "rewritten"

    @abstractmethod
    def match(self, node: Node, program: Program) -> Match | None:
        """What was found at an anchor, or None if it is not this pattern."""

    def check(self, match: Match, program: Program) -> None:
        """`require` each condition under which the replacement is right and worthwhile."""

    @abstractmethod
    def replace(self, match: Match, edit: Editor) -> None:
        """Build the replacement. ``edit`` adds nodes just before the anchor."""

    def run(self, draft: Draft) -> None:
        """Match, check and replace until nothing matches. A subclass need not override this."""
        for _ in range(_MOST_SWEEPS):
            draft.remarks.clear()
            if not self._sweep(draft):
                return
        raise PasskitError(
            f"it still matches after {_MOST_SWEEPS} sweeps; match() must not accept what "
            "replace() builds"
        )

    def _sweep(self, draft: Draft) -> bool:
        """Visit each anchor once. True if another sweep is needed."""
        done = draft.rewrites
        for node in draft.program.find(self.anchors):
            if internals.is_erased(node) or (match := self._accept(node, draft)) is None:
                continue
            if draft.open():
                return True
            try:
                self.replace(match, draft.editor(node))
            except ProtectedNodeError as error:
                error.anchor = node.name
                raise
            draft.rewrites += 1
            draft._anchors.append(node.name)
        return draft.rewrites > done

    def _accept(self, node: Node, draft: Draft) -> Match | None:
        try:
            match = self.match(node, draft.program)
            if match is not None:
                require(not _is_autocast(node, draft.program), "it is under autocast")
                require(node.name not in draft._refused, draft._refused.get(node.name, ""))
                self.check(match, draft.program)
        except Refusal as refusal:
            draft.remark(node, f"not {self.verb}: {refusal}")
            return None
        return match


def anchors_of(draft: Draft) -> tuple[str, ...]:
    """The names of the nodes at which a `Rewrite` replaced something."""
    return tuple(dict.fromkeys(draft._anchors))


def _is_autocast(node: Node, program: Program) -> bool:
    """There the dtypes that run are not those that the operators would give elsewhere."""
    regions = program.find({"wrap_with_autocast"}) if program.in_branch(node) else ()
    inside = (graph_modules(body) for region in regions for body in bodies(region))
    return any(node.graph.owning_module in modules for modules in inside)
