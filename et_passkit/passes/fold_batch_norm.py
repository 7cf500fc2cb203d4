"""``core.fold_batch_norm``"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch.fx import Node

from et_passkit.engine import (
    Convolution,
    Editor,
    Program,
    Rewrite,
    arguments,
    float_weight,
    is_tensor,
    op_name,
    require,
    shape,
    users,
    value,
)

# The names of the weight and the bias. addmm is what the edge dialect makes of a linear layer.
_LAYERS = {
    "convolution": ("weight", "bias"),
    "linear": ("weight", "bias"),
    "addmm": ("mat2", "input"),
}
_STATISTICS = ("running_mean", "running_var", "weight", "bias")


@dataclass(frozen=True)
class Normalized:
    layer: Node
    norm: Node
    folded: list[torch.Tensor] = field(default_factory=list)
    """The new weight and bias, once `FoldBatchNorm.check` has computed them."""

    @property
    def results(self) -> list[Node]:
        return [self.norm] if is_tensor(self.norm) else users(self.norm)

    def tensors(self, program: Program) -> list[torch.Tensor | None]:
        """The layer's weight and bias, then the norm's mean, variance, scale and shift."""
        named = [(key, arguments(self.layer)[key]) for key in _LAYERS[op_name(self.layer)]]
        named += [(key, arguments(self.norm)[key]) for key in _STATISTICS]
        return [node and float_weight(node, program, key) for key, node in named]


class FoldBatchNorm(Rewrite[Normalized]):
    """Outside training, batch norm is an affine map that the layer before it can apply.

        batch_norm(conv(x, w, b))  ->  conv(x, w * k, (b - mean) * k + shift)

    The folded weights are new tensors, so a weight that another layer shares stays as it is.
    """

    anchors = ("batch_norm",)
    verb = "folded"

    def match(self, node: Node, program: Program) -> Normalized | None:
        layer = arguments(node)["input"]
        return Normalized(layer, node) if op_name(layer) in _LAYERS else None

    def check(self, found: Normalized, program: Program) -> None:
        layer, args = found.layer, arguments(found.norm)
        require(not args.get("training"), "it is in training mode")
        require(args.get("running_mean"), "it keeps no running statistics")
        require(len(users(layer)) == 1, f"the layer's output has {len(users(layer))} users")
        on_channels = (
            Convolution.at(layer) if op_name(layer) == "convolution" else len(shape(layer)) == 2
        )
        require(on_channels, "it does not normalise the layer's output channels")
        require(all(arguments(layer).get(key, 1) == 1 for key in ("alpha", "beta")), "addmm scales")
        require(
            all(r is found.norm or r.args[1] == 0 for r in found.results), "its statistics are used"
        )
        found.folded[:] = self._folded(found, program)
        require(all(t.isfinite().all() for t in found.folded), "the folded weights overflow")

    def replace(self, found: Normalized, edit: Editor) -> None:
        # Built where the layer stands, since its input may be changed in place after that.
        edit = edit.before(found.layer)
        weight, bias = found.folded
        names, norm = _LAYERS[op_name(found.layer)], arguments(found.norm)
        old_weight, old_bias = (arguments(found.layer)[name] for name in names)
        constants = (
            edit.constant(weight, "weight", [old_weight, norm["weight"]]),
            edit.constant(bias, "bias", [old_bias, norm["weight"], norm["bias"]]),
        )
        folded = edit.call_like(found.layer, **dict(zip(names, constants, strict=True)))
        for result in found.results:
            edit.replace(result, folded)
        edit.erase(found.norm)

    @staticmethod
    def _folded(found: Normalized, program: Program) -> tuple[torch.Tensor, torch.Tensor]:
        weight, bias, mean, variance, scale, shift = found.tensors(program)
        assert weight is not None and mean is not None and variance is not None
        gain = (variance.double() + arguments(found.norm)["eps"]).rsqrt()
        gain = gain if scale is None else gain * scale
        offset = ((0 if bias is None else bias) - mean.double()) * gain + (
            0 if shift is None else shift
        )

        conv = Convolution.at(found.layer)
        if conv and conv.transposed:  # Its weight is (in, out / groups, ...).
            per_weight = gain.view(conv.groups, -1).repeat_interleave(len(weight) // conv.groups, 0)
        else:
            per_weight = gain.view(1, -1) if op_name(found.layer) == "addmm" else gain.view(-1, 1)
        per_weight = per_weight.view(*per_weight.shape, *[1] * (weight.dim() - 2))
        dtype = value(found.layer).dtype
        return weight.mul(per_weight.to(torch.promote_types(dtype, torch.float32))).to(
            dtype
        ), offset.to(dtype)
