"""PT2E quantization that leaves the caller's model, state and data as they were."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from et_passkit.engine import internals
from et_passkit.engine.annotations import rebind_quantization
from et_passkit.engine.forks import weight_nodes
from et_passkit.engine.internals import pytree
from et_passkit.engine.program import Program
from et_passkit.engine.values import dynamic_shapes_of
from et_passkit.quantization.calibration import Call, calibration_calls, copied
from et_passkit.quantization.masks import MarkedMasks
from et_passkit.quantization.refining import leave_headroom, refined_weights
from et_passkit.quantization.scheme import Scheme
from et_passkit.quantization.sharing import Shared, ShareWeightScales
from et_passkit.quantization.weights import weights_of

_MOST_KEPT = 64  # Calibration batches, for rounding weights. The others may stream by.


@dataclass(frozen=True)
class Quantized:
    """A quantized program, and what explaining its error takes.

    Attributes:
        unfolded: The same graph with its float weights, each behind a quantize of its own.
        batches: The first that it was calibrated on, as many as were kept.
        shared: What ``core.share_weight_scales`` did.
    """

    program: ExportedProgram
    unfolded: Program
    batches: list[Call]
    shared: Shared


def quantize(
    program: ExportedProgram,
    example: Call,
    quantizer: Any,
    calibration: Iterable[Any] | None,
    dynamic_shapes: Any,
    scheme: Scheme | None = None,
    sharing: ShareWeightScales | None = None,
    keeps_batches: bool = False,
) -> Quantized:
    """``scheme`` is what the quantizer was made from, unless it is the user's."""
    source = Program(program)
    stored = {str(source.state_name(node)): source.stored(node) for node in weight_nodes(source)}
    initial = {name: tensor for name, tensor in stored.items() if name in source.mutated}
    calls, kept = calibration_calls(program, example, calibration), list[Call]()
    is_refined = scheme is not None and not scheme.is_vendors_own
    observed, first_batch = observe(
        program,
        quantizer,
        _keeping(calls, kept) if is_refined or sharing or keeps_batches else calls,
    )
    if is_refined:
        leave_headroom(observed)
    converted = convert_pt2e(observed, fold_quantize=False)
    rounded = refined_weights(Program(converted), scheme, kept) if scheme else {}
    shared = Shared()
    if scheme and sharing:
        plain = [w for w in weights_of(Program(converted)) if w.name not in rounded]
        shared = sharing.choose(Program(converted), plain, kept)
    rounded.update(shared.weights)
    changed = [w for w in weights_of(Program(converted)) if w.name in rounded] if rounded else []
    for weight in changed:
        weight.set_steps(rounded[weight.name].steps)
    unfolded = Program(internals.copy_module(converted))
    for weight in changed:  # After the copy, which keeps the float weights.
        weight.set_values(rounded[weight.name].values)
    state = {name: tensor for name, tensor in initial.items() if name in _mutated_state(converted)}
    internals.fold_quantized_weights(converted, computed_from(state, converted))
    for module in (unfolded.module, converted):  # Last, because folding runs in-place operators.
        _set_copies(module, state)
    if dynamic_shapes is None:
        dynamic_shapes = dynamic_shapes_of(source, pytree.tree_leaves(example))
    exported = torch.export.export(converted, *example, dynamic_shapes=dynamic_shapes)
    return Quantized(exported, unfolded, kept or [first_batch], shared)


def observe(
    program: ExportedProgram, quantizer: Any, calls: Iterator[Call]
) -> tuple[torch.fx.GraphModule, Call]:
    """A calibrated module with tensors of its own, and the first batch that it saw."""
    first = copied(next(calls))
    # With its guards, the module holds a call_module that some vendors' passes reject.
    module = program.module(check_guards=False)
    rebind_quantization(module.graph)
    # Calibration changes state, and Qualcomm's quantizer clips infinite constants in place.
    read = (str(node.target) for node in module.graph.find_nodes(op="get_attr"))
    stored = {name: attrgetter(name)(module) for name in read}
    _set_copies(module, {n: t for n, t in stored.items() if isinstance(t, torch.Tensor)})
    masks = MarkedMasks(module, first)
    masks.bound_constants()
    observed = prepare_pt2e(module, quantizer)
    with torch.no_grad():
        for call in itertools.chain([first], calls):
            args, kwargs = copied(masks.bounded(call))
            observed(*args, **kwargs)
    masks.warn_of_idle_masks()
    return observed, first


def _keeping(calls: Iterator[Call], kept: list[Call]) -> Iterator[Call]:
    for call in calls:
        if len(kept) < _MOST_KEPT:
            kept.append(copied(call))
        yield call


def _mutated_state(module: torch.fx.GraphModule) -> frozenset[str]:
    program = Program(module)
    return program.mutated - {node.name for node in program.user_inputs()}


def computed_from(state: Collection[str], module: torch.fx.GraphModule) -> set[torch.fx.Node]:
    """torchao takes every buffer for a constant, and would freeze these at their present values."""
    found = {node for node in module.graph.find_nodes(op="get_attr") if node.target in state}
    for node in module.graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _set_copies(module: torch.nn.Module, state: dict[str, torch.Tensor]) -> None:
    for name, tensor in state.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, internals.copy_on_write(tensor))
