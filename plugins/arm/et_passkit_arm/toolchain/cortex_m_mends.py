"""Mend the steps of ExecuTorch's Cortex-M backend that spoil or refuse ordinary models."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from executorch.backends.cortex_m.passes import CortexMPassManager
from executorch.backends.cortex_m.passes.explicit_layout_pass import (
    ValidateCortexMExplicitLayoutPass,
)
from executorch.backends.cortex_m.quantizer.quantizer import CortexMQuantizer
from executorch.backends.cortex_m.target_config import CortexMTargetConfig
from executorch.backends.transforms.channels_last_layout import LAYOUT_PERMUTE_COPY
from executorch.exir import (
    EdgeProgramManager,
)
from executorch.exir.pass_base import ExportPass, PassResult
from torch import Tensor, nn
from torch.fx import GraphModule

from et_passkit.engine import Program, op_name, value
from et_passkit_arm import patches

_KEPT_WHOLE = ("linear", "silu", "hardsigmoid", "hardswish")


class StatefulQuantizer(CortexMQuantizer):
    def transform_for_annotation(self, model: GraphModule) -> GraphModule:
        """The backend gives each reader of a buffer its own, so that none would see a write."""
        given = Program(model)
        reads = model.graph.find_nodes(op="get_attr")
        state = {n.target: attrgetter(n.target)(model) for n in reads if n.target in given.mutated}
        model = super().transform_for_annotation(model)
        for name, tensor in state.items():
            reads = model.graph.find_nodes(op="get_attr")
            twins = [node for node in reads if attrgetter(node.target)(model) is tensor]
            _register_buffer(model, name, tensor)
            first, *others = sorted(twins)
            first.target = name
            for twin in others:
                twin.replace_all_uses_with(first)
                model.graph.erase_node(twin)
        model.recompile()
        return model


def _register_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    *path, last = name.split(".")
    for step in path:
        if not hasattr(module, step):
            module.add_module(step, nn.Module())
        module = getattr(module, step)
    module.register_buffer(last, tensor)


class _PlainFloatPermutes(ExportPass):
    """The backend moves its layout copies in among float operators, and then refuses them there."""

    def call(self, module: GraphModule) -> PassResult:
        copies = module.graph.find_nodes(op="call_function", target=LAYOUT_PERMUTE_COPY)
        floats = [node for node in copies if value(node).dtype != torch.int8]
        for node in floats:
            node.target = patches.OPERATORS.load().edge.aten.permute_copy.default
        return PassResult(module, bool(floats))


def _of_any_integers(
    infer: Callable[..., Tensor], a: Tensor, b: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Until a layer has its kernel, tracing gives its result the int32 of its bias."""
    return infer(a, b if b.is_floating_point() else b.to(a.dtype), *args, **kwargs)


def with_kernels(edge: EdgeProgramManager, core: CortexMTargetConfig) -> EdgeProgramManager:
    passes = list(CortexMPassManager.explicit_layout_pass_list)
    passes.insert(passes.index(ValidateCortexMExplicitLayoutPass), _PlainFloatPermutes)
    with patches.BMM_SHAPE.wrapped(_of_any_integers):
        return edge.transform(CortexMPassManager(passes=passes, target_config=core))


class DecomposeLeftovers(ExportPass):
    """The backend keeps these whole for its integer kernels. In float they have no portable one."""

    def call(self, module: GraphModule) -> PassResult:
        is_needed = any(op_name(node) in _KEPT_WHOLE for node in module.graph.nodes)
        return super().call(module) if is_needed else PassResult(module, False)

    def call_operator(self, op: Any, args: Any, kwargs: Any, meta: Any) -> Any:
        aten, call = patches.OPERATORS.load().edge.aten, super().call_operator

        def run(target: Any, *operands: Any) -> Any:
            return call(target, operands, {}, meta)

        if op == aten.linear.default:
            x, weight, bias = (*args, kwargs.get("bias"))[:3]
            outputs, inputs = weight.data.shape
            rows = run(aten.view_copy.default, x, [-1, inputs])
            y = run(aten.mm.default, rows, run(aten.permute_copy.default, weight, [1, 0]))
            y = y if bias is None else run(aten.add.Tensor, y, bias)
            return run(aten.view_copy.default, y, [*x.data.shape[:-1], outputs])
        if op == aten.silu.default:
            return run(aten.mul.Tensor, args[0], run(aten.sigmoid.default, args[0]))
        if op in (aten.hardsigmoid.default, aten.hardswish.default):
            ramp = run(aten.clamp.default, run(aten.add.Scalar, args[0], 3.0), 0.0, 6.0)
            gate = run(aten.div.Scalar, ramp, 6.0)
            return gate if op == aten.hardsigmoid.default else run(aten.mul.Tensor, args[0], gate)
        return call(op, args, kwargs, meta)
