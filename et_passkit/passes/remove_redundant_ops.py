"""``core.remove_redundant_ops``"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    aliasing,
    input_qparams,
    op_name,
    operand,
    output_qparams,
    require,
    users,
    value,
)
from et_passkit.engine.branches import is_chosen_result
from et_passkit.engine.gradients import stops_gradient
from et_passkit.engine.ops import STORAGE_TRANSPOSE
from et_passkit.engine.sizes import same_layout
from et_passkit.engine.values import restride


@dataclass(frozen=True)
class Copy:
    """``result`` has the values of ``source``. In a quantized graph both are integer codes."""

    node: Node
    source: Node
    result: list[Node]
    restrided: dict[Node, Any] | None = field(default_factory=dict)


@dataclass(frozen=True)
class RemoveRedundantOps(Rewrite[Copy]):
    """Drop copies that change nothing.

        y = clone(x); f(y)                     ->  f(x)
        y = quantize(clone(dequantize(x)))     ->  y = x      (with the same scale and zero point)

    With ``backend_chooses_layout``, a delegate also loses copies that only change memory format.
    """

    anchors = ("clone", "alias", "to")
    verb = "removed"
    backend_chooses_layout: bool = False

    def match(self, node: Node, program: Program) -> Copy | None:
        source = operand(node)
        old, new = value(source), value(node)
        if (old.dtype, old.device, old.layout) != (new.dtype, new.device, new.layout):
            return None
        require(STORAGE_TRANSPOSE not in node.meta, "it changes the storage order")
        restrided: dict[Node, Any] | None = {}
        if not same_layout(old, new):
            if not (self.backend_chooses_layout and program.scope == "delegate"):
                return None
            restrided = restride(node, old)
        if op_name(source) == "dequantize" and output_qparams(node):
            require(input_qparams(source) == output_qparams(node), "it requantizes")
            return Copy(node, operand(source), users(node), restrided)
        return Copy(node, source, [node], restrided)

    def check(self, copy: Copy, program: Program) -> None:
        views = list(aliasing.views(*copy.result))
        require(not stops_gradient(copy.node, program), "it stops gradients")
        require(copy.restrided is not None, "its memory format reaches an output or a branch")
        require(all(op_name(view) != "as_strided" for view in views), "as_strided reads its memory")
        if is_chosen_result(copy.source):
            reshapes = (user for view in views for user in users(view) if op_name(user) == "view")
            require(not any(reshapes), "the runtime cannot reshape a branch's result in place")
        if copy.source not in aliasing.viewed(copy.node) or program.is_edge:
            require(not any(aliasing.writes_to(iter(views))), "the copy is changed in place")
            require(not self._changes_later(copy, program), "it is a snapshot of mutated data")
        if any(map(aliasing.is_returned, views)):
            bases = aliasing.bases(copy.source)
            shared = set(aliasing.views(*bases)).difference(views)
            require(
                all(base.op == "call_function" for base in bases),
                "an output would alias an input or a weight",
            )
            require(
                len(copy.result) == 1 and not any(map(aliasing.is_returned, shared)),
                "two outputs would share memory",
            )

    def replace(self, copy: Copy, edit: Editor) -> None:
        for node, restrided in (copy.restrided or {}).items():
            edit.annotate(node, "val", restrided)
        for result in copy.result:
            edit.replace(result, copy.source)

    @staticmethod
    def _changes_later(copy: Copy, program: Program) -> bool:
        if program.is_written(copy.source, after=copy.node):
            return True
        # The runtime writes mutated state back while the copy may still be read.
        written_back = program.mutated.intersection(
            program.write_backs() if program.mutated else ()
        )
        bases = aliasing.bases(copy.source) if written_back else []
        return any((program.state_name(base) or base.name) in written_back for base in bases)
