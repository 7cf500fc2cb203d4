"""One view of a convolution in all its spellings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from et_passkit.engine.editor import Editor
from et_passkit.engine.ops import arguments, op_name, shape, spelling
from et_passkit.engine.program import Program
from et_passkit.engine.refusals import Refusal, require


@dataclass(frozen=True)
class Convolution:
    """A convolution's arguments, each tuple with one entry for each spatial axis.

    ``padding`` is None for "same" padding that differs between the two sides.
    """

    node: Node
    input: Node
    weight: Node
    bias: Node | None
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...] | None
    dilation: tuple[int, ...]
    groups: int
    transposed: bool

    @classmethod
    def at(cls, node: Node) -> Convolution | None:
        """None unless the node is a convolution over a batch, with literal settings."""
        if op_name(node) != "convolution":
            return None
        args = arguments(node)
        kernel = shape(args["weight"])[2:]
        settings = [args["groups"], *kernel, *args["stride"], *args["dilation"], *args["padding"]]
        batched = len(shape(args["input"])) == len(kernel) + 2
        if not batched or not all(isinstance(setting, int | str) for setting in settings):
            return None

        def per_axis(sizes: Any) -> tuple[int, ...]:
            return tuple(sizes) * (len(kernel) // len(sizes))

        dilation, padding = per_axis(args["dilation"]), args["padding"]
        if isinstance(padding, str):
            totals = [
                d * (k - 1) * (padding == "same") for d, k in zip(dilation, kernel, strict=True)
            ]
            padding = None if any(total % 2 for total in totals) else [t // 2 for t in totals]
        return cls(
            *(node, args["input"], args["weight"], args["bias"], kernel, per_axis(args["stride"])),
            padding=padding and per_axis(padding),
            dilation=dilation,
            groups=args["groups"],
            transposed=args.get("transposed", "transpose" in spelling(node)),
        )

    @property
    def is_depthwise(self) -> bool:
        """Each output channel reads one input channel, and there is more than one of those."""
        return self.groups > 1 and not self.transposed and shape(self.weight)[1] == 1

    def rebuild(self, edit: Editor, **changes: Any) -> Node:
        """Call the convolution again with some fields changed. A tensor becomes a new weight."""
        for key, change in changes.items():
            if isinstance(change, torch.Tensor):
                changes[key] = edit.constant(change, key, [getattr(self, key)])
            elif isinstance(change, tuple):
                changes[key] = list(change)
        if not isinstance(arguments(self.node)["padding"], str) or not (
            changes.keys() & {"padding", "stride"}
        ):
            return edit.call_like(self.node, **changes)
        new = replace(self, **changes)
        assert new.padding is not None
        op = getattr(torch.ops.aten, f"conv{len(self.kernel)}d").default
        settings = map(list, (new.stride, new.padding, new.dilation))
        return edit.call(op, new.input, new.weight, new.bias, *settings, new.groups)

    def replace(self, edit: Editor, **changes: Any) -> None:
        """Put the convolution, rebuilt with ``changes``, in its own place with its own strides."""
        # A result takes its strides from the input. A copy there keeps a batch norm fusable.
        source = edit.strided_like(changes.pop("input", self.input), self.node)
        edit.substitute(self.node, self.rebuild(edit, input=source, **changes))


def float_weight(node: Node, program: Program, role: str = "weight") -> torch.Tensor:
    """The values of a weight that a fold may rework, or a refusal."""
    require(op_name(node) != "dequantize", f"its {role} is already quantized")
    require(not program.in_branch(node), f"its {role} is an operand of a branch")
    found = program.constant(node)
    if found is None or not found.is_floating_point():
        raise Refusal(f"its {role} is not a constant of floats")
    return found


def times_inputs(weight: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """A layer's weight with one factor for each input channel folded in, whatever its groups."""
    groups = len(factors) // weight.shape[1]
    by_output = factors.view(groups, -1).repeat_interleave(len(weight) // groups, 0)
    return weight * by_output.view(*by_output.shape, *[1] * (weight.dim() - 2))
