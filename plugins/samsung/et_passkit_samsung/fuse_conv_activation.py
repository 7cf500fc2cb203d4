"""``samsung.fuse_conv_activation``"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from et_passkit.engine import (
    Editor,
    Program,
    Rewrite,
    only_user,
    op_name,
    require,
    users,
)
from et_passkit_samsung.activations import FUSED, bounds, fused_kind

_MOVED = ("quantize_attrs", "real_out")


@dataclass(frozen=True)
class Fusion:
    conv: Node
    activation: Node
    kind: str | None


class FuseConvActivation(Rewrite[Fusion]):
    """ENN applies relu or relu6 inside a convolution that says so in ``meta["activation"]``.

        program:   relu(conv(x))  ->  relu(conv[activation="RELU"](x))
        delegate:  relu(conv(x))  ->  conv[activation="RELU"](x)

    A hardtanh or clamp with the same bounds counts too. In program scope the activation stays,
    because the convolution may yet end up on the CPU.
    """

    anchors = ("convolution",)
    verb = "fused"

    def match(self, node: Node, program: Program) -> Fusion | None:
        activation = next(filter(None, map(_activation_behind, users(node))), None)
        if activation is None:
            return None
        kind = fused_kind(activation)
        marked = kind is not None and node.meta.get("activation") == kind
        return None if marked and program.scope == "program" else Fusion(node, activation, kind)

    def check(self, fusion: Fusion, program: Program) -> None:
        conv = fusion.conv
        require(len(users(conv)) == 1, f"its output has {len(users(conv))} users")
        require(
            only_user(conv) is fusion.activation and "quantize_attrs" not in conv.meta,
            "its own output is quantized",
        )
        require(fusion.kind, "the activation's bounds are those of neither relu nor relu6")
        earlier = conv.meta.get("activation", fusion.kind)
        require(earlier == fusion.kind, f"it is already fused with {earlier}")

    def replace(self, fusion: Fusion, edit: Editor) -> None:
        edit.annotate(fusion.conv, "activation", fusion.kind)
        if edit.program.scope == "delegate":
            for key in fusion.activation.meta.keys() & _MOVED:
                edit.annotate(fusion.conv, key, fusion.activation.meta[key])
            edit.replace(fusion.activation, fusion.conv)


def apply_activation(node: Node, operands: Mapping[Node, Any], value: Any) -> Any:
    """What ENN computes for a node that carries the annotation."""
    return value.clamp(*FUSED[node.meta["activation"]]) if "activation" in node.meta else value


def _activation_behind(user: Node) -> Node | None:
    """The activation that a user is, or that follows it behind a quantize and dequantize."""
    found: Node | None = user
    while found is not None and op_name(found) in ("quantize", "dequantize"):
        found = only_user(found)
    return found if found is not None and bounds(found) else None
