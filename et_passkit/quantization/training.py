"""A module that rounds as the vendor's quantizer will, and lets gradients through."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter, Node
from torchao.quantization import pt2e

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, in_order_of
from et_passkit.engine import Program, op_name, operand
from et_passkit.engine.internals import pytree
from et_passkit.quantization.observers import observer_at, replace_observers
from et_passkit.quantization.pt2e import Pt2e, tensors_of
from et_passkit.toolchain.base import Toolchain

_RANGE_OBSERVERS = (pt2e.MinMaxObserver, pt2e.HistogramObserver, pt2e.PerChannelMinMaxObserver)


@dataclass(frozen=True)
class Origin:
    """What a module was prepared for. ``passes`` have run on it."""

    target: str
    quantizer: str | None
    passes: tuple[str, ...]


class Trainable(torch.nn.Module):
    """What `prepare_qat` gives. Train it on batches of any size, then give it to `lower`.

    Ranges follow the data in training mode, and stand still in eval mode.
    """

    def __init__(self, observed: GraphModule, example: Call, origin: Origin) -> None:
        super().__init__()
        _round_at_observers(observed)
        _set_fixed_weights_apart(observed)
        self.graph, self.example, self.origin = observed, example, origin
        self._has_state = bool(Program(observed).mutated)
        self.train()

    def train(self, mode: bool = True) -> Self:
        """The graph's own method refuses, since it was exported in one mode."""
        self.training = mode
        for module in self.graph.modules():
            if isinstance(module, pt2e.FakeQuantizeBase):
                module.enable_observer(mode)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The rewrites have fixed the batch size, so a larger batch is run as several at once."""
        given = pytree.tree_leaves(in_order_of(self.example, Call(args, kwargs)))
        usual = pytree.tree_leaves(self.example)
        if len(given) != len(usual):
            raise PasskitError(f"The model takes {len(usual)} inputs, and was given {len(given)}.")
        pairs = list(zip(given, usual, strict=True))
        batched = [(x, y) for x, y in pairs if isinstance(y, Tensor) and x.shape != y.shape]
        if not batched:
            return self.graph(*args, **kwargs)
        size, count = len(batched[0][1]), len(batched[0][0])
        if self._has_state or any(
            (len(y), x.shape) != (size, (count, *y.shape[1:])) for x, y in batched
        ):
            shapes = [list(y.shape) for _, y in pairs if isinstance(y, Tensor)]
            change = "nothing, since it keeps state" if self._has_state else "only their first axis"
            raise PasskitError(f"The model was prepared for inputs of {shapes}. Change {change}.")
        rows = torch.arange(-(-count // size) * size) % count  # The last part is filled up.
        parts = [
            x[rows].unflatten(0, (-1, size)) if isinstance(y, Tensor) and x.shape != y.shape else x
            for x, y in pairs
        ]
        inputs = Program(self.graph).user_inputs()
        stacked = {
            node for node, x, part in zip(inputs, given, parts, strict=True) if part is not x
        }
        run = _InParts(self.graph, stacked)
        results = run.run(*parts, enable_io_processing=False)
        pairs = list(zip(results, Program(self.graph).outputs(), strict=True))
        whole = [y.flatten(0, min(1, y.dim() - 1))[:count] if n in stacked else y for y, n in pairs]
        return self.graph.graph.process_outputs(whole)


class _InParts(Interpreter):
    """Runs a graph on tensors with one more leading axis. Rounding sees all parts together."""

    def __init__(self, module: GraphModule, stacked: set[Node]) -> None:
        super().__init__(module)
        self._stacked = stacked

    def run_node(self, node: Node) -> Any:
        sources = [source for source in node.all_input_nodes if source in self._stacked]
        if not sources:
            return super().run_node(node)
        if "assert" in op_name(node):
            return None
        self._stacked.add(node)
        if node.op != "call_function":
            return super().run_node(node)

        def call(*parts: Any) -> Any:
            known = {**self.env, **dict(zip(sources, parts, strict=True))}
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            return node.target(*args, **kwargs)  # type: ignore[operator]

        return torch.vmap(call, randomness="different")(*map(self.env.__getitem__, sources))


def _set_fixed_weights_apart(module: GraphModule) -> None:
    """As buffers, so that every parameter trains. Most are kernels that a pass has added."""
    for owner in module.modules():
        for name, weight in list(owner.named_parameters(recurse=False)):
            if not weight.requires_grad:
                delattr(owner, name)
                owner.register_buffer(name, weight.data)


def _round_at_observers(module: GraphModule) -> None:
    """Each calibrated observer becomes a fake quantizer that starts with its range."""
    program, twins = Program(module), dict[Any, torch.nn.Module]()
    for node in module.graph.find_nodes(op="call_module"):
        observer = observer_at(node)
        is_ranged = isinstance(observer, _RANGE_OBSERVERS) and observer.dtype != torch.float32
        if is_ranged and observer not in twins:
            twins[observer] = _fake_quantizer(observer, program.is_constant(operand(node)))
    replace_observers(program, twins)


def _fake_quantizer(observer: Any, is_weight: bool) -> torch.nn.Module:
    is_by_channel = isinstance(observer, pt2e.PerChannelMinMaxObserver)
    settings = {
        key: getattr(observer, key) for key in ("dtype", "qscheme", "quant_min", "quant_max")
    }
    settings |= {"eps": float(observer.eps)} | (
        {"ch_axis": observer.ch_axis} if is_by_channel else {}
    )
    if is_weight or is_by_channel:  # A weight has no past to average over.
        settings["averaging_constant"] = 1.0
    moving = (
        pt2e.MovingAveragePerChannelMinMaxObserver
        if is_by_channel
        else pt2e.MovingAverageMinMaxObserver
    )
    twin = pt2e.FakeQuantize(moving, **settings)
    ranges = twin.activation_post_process
    scale, zero_point = observer.calculate_qparams()
    ranges.min_val, ranges.max_val = observer.min_val.clone(), observer.max_val.clone()
    if isinstance(observer, pt2e.HistogramObserver):  # It has left outliers outside its range.
        limits = (float((code - zero_point) * scale) for code in (twin.quant_min, twin.quant_max))
        ranges.min_val, ranges.max_val = map(torch.tensor, limits)
    twin.scale, twin.zero_point = scale.float().reshape(-1), zero_point.int().reshape(-1)
    return twin


def finished(trained: Trainable, call: Call | None, toolchain: Toolchain) -> ExportedProgram:
    """The quantized program. ``trained`` stays as it is, and can be trained further."""
    call = trained.example if call is None else in_order_of(trained.example, call)
    usual, given = (
        [getattr(x, "shape", x) for x in pytree.tree_leaves(c)] for c in (trained.example, call)
    )
    if given != usual:
        raise PasskitError(
            f"The model was prepared for inputs of {usual}, and these are {given}. Give "
            "prepare_qat the inputs that will ship; it trains on batches of any size."
        )
    module = copy.deepcopy(trained.graph).cpu().requires_grad_(False)
    for node in module.graph.find_nodes(op="call_module"):
        if (weight := operand(node)).op == "get_attr":  # The last step has changed it.
            rounding = module.get_submodule(str(node.target))
            if isinstance(rounding, pt2e.FakeQuantize):
                rounding.activation_post_process(Program(module).stored(weight))
    steps = Pt2e(toolchain, None)
    converted = steps.converted(Program(module))
    state = {
        name: item for name, item in tensors_of(converted).items() if name in converted.mutated
    }
    return steps.exported(converted, state, call, None)
