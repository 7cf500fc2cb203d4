"""Make a program take and give integer codes, and say what its inputs and outputs are."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit.contracts.errors import PasskitError
from et_passkit.data.calls import Call, spread
from et_passkit.data.streams import Feedback
from et_passkit.engine import Draft, Program, QuantParams, forks, is_tensor, operand, value
from et_passkit.engine.internals import pytree
from et_passkit.engine.quantization import output_qparams, qparams_of
from et_passkit.engine.sizes import dim_order, example_size, is_static
from et_passkit.engine.values import limits_of
from et_passkit.quantization.layers import is_dequantize
from et_passkit.reporting.deployment import IO, Port
from et_passkit.verification.interpreter import Eager

_OPS = torch.ops.quantized_decomposed
_MOST_BATCHES = 64


class IntegerEdges(ExportedProgramPassBase):
    """Drops the first quantize of each float input, and the last dequantize of each output.

    Where the quantizer has left none, the edge gets a scale from its range on ``calls``. An output
    that is fed back gets the scale of its input.

    Attributes:
        inputs: After the pass, the parameters of each input that it changed, by position.
        outputs: Likewise, among the user's outputs.
    """

    def __init__(
        self, quantized: ExportedProgram, calls: Sequence[Call], feedback: Feedback
    ) -> None:
        self._fed = {made: taken for taken, made in feedback.items()}
        self._quantized, self._batches = (
            quantized,
            list(
                map(
                    pytree.tree_leaves,
                    spread(calls, _MOST_BATCHES) if feedback else calls[:_MOST_BATCHES],
                )
            ),
        )
        self.inputs: dict[int, QuantParams] = {}
        self.outputs: dict[int, QuantParams] = {}

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        draft = Draft(given := Program(exported_program))
        draft.open()
        program = draft.program
        for position, node in enumerate(program.user_inputs()):
            if _is_float(node):
                self.inputs[position] = self._convert_input(node, position, draft)
        returned, output = program.outputs(), program.graph.output_node()
        places = [k for k, target in enumerate(program.write_backs()) if target is None]
        for position, place in enumerate(places):
            if _is_float(node := returned[place]):
                returned[place], self.outputs[position] = self._as_codes(node, position, draft)
        stale, output.args = output.all_input_nodes, (tuple(returned),)
        for node in stale:
            draft.editor(output).erase(node)
        program.source.example_inputs = None
        forks.finish(program, given)
        forks.generate_code(program)
        return ExportedProgramPassResult(program.source, True)

    def _convert_input(self, node: Node, position: int, draft: Draft) -> QuantParams:
        if node.name in draft.program.mutated:
            raise PasskitError(
                f"The model writes to its input {node.name}, which therefore cannot be integers. "
                "Return the new value instead, or leave out quantized_io."
            )
        readers, floats, own = list(node.users), value(node), output_qparams(node)
        grid = own or _covering([batch[position] for batch in self._batches], draft.program)
        with floats.fake_mode:
            node.meta["val"] = floats.to(grid.dtype)
        if own:
            for quantize in readers:
                draft.editor(quantize).replace(quantize, node)
        elif readers:
            cast = {} if floats.dtype == torch.float32 else {"out_dtype": floats.dtype}
            edit = draft.editor(min(readers))
            restored = edit.call(_OPS.dequantize_per_tensor.default, node, *grid.arguments, **cast)
            for reader in readers:
                reader.replace_input_with(node, restored)
        return grid

    def _as_codes(self, node: Node, position: int, draft: Draft) -> tuple[Node, QuantParams]:
        fed = self.inputs.get(self._fed.get(position, -1))
        if is_dequantize(node) and (own := qparams_of(node)) and fed in (None, own):
            return operand(node), own
        grid = fed or _covering([results[position] for results in self._results], draft.program)
        edit = draft.editor(draft.program.graph.output_node())
        return edit.call(_OPS.quantize_per_tensor.default, node, *grid.arguments), grid

    @functools.cached_property
    def _results(self) -> list[list[Any]]:
        return list(map(Eager(Program(self._quantized)), self._batches))


def _is_float(node: Any) -> bool:
    return isinstance(node, Node) and is_tensor(node) and value(node).is_floating_point()


def _covering(tensors: Sequence[torch.Tensor], program: Program) -> QuantParams:
    """With as many bits as the program's activations have, and a code for zero."""
    grids = filter(None, map(qparams_of, program.find({"quantize"})))
    is_wide = any(grid.quant_max - grid.quant_min > 255 for grid in grids)
    limits = torch.iinfo(dtype := torch.int16 if is_wide else torch.int8)
    seen = torch.cat([torch.zeros(1), *(x[x.isfinite()].flatten().float() for x in tensors)])
    scale = float(seen.max() - seen.min()) / (limits.max - limits.min) or 1.0
    zero_point = limits.min - round(float(seen.min()) / scale)
    return QuantParams(scale, zero_point, limits.min, limits.max, dtype)


def io_of(
    lowered: ExportedProgram, edges: IntegerEdges | None, feedback: Feedback | None = None
) -> IO:
    program = Program(lowered)
    results, fed_by = program.user_outputs(), (feedback or {}).get
    tree = lowered.call_spec.out_spec
    paths = pytree.tree_leaves_with_path(pytree.tree_unflatten(range(tree.num_leaves), tree))
    inputs, outputs = (edges.inputs, edges.outputs) if edges else ({}, {})
    port, names = partial(_port, program), [node.name for node in program.user_inputs()]
    return IO(
        tuple(
            replace(port(n.name, n, inputs.get(k)), fed_by=fed_by(k))
            for k, n in enumerate(program.user_inputs())
        ),
        tuple(
            port(f"output{pytree.keystr(path)}", results[k], outputs.get(k)) for path, k in paths
        ),
        tuple(names.index(target) for target in program.write_backs() if target in names),
    )


def _port(program: Program, name: str, node: Any, grid: QuantParams | None) -> Port:
    fake = node.meta.get("val") if isinstance(node, Node) else node
    if not isinstance(fake, torch.Tensor):
        return Port(name, type(fake).__name__.removeprefix("Sym").lower())
    sizes = tuple(map(example_size, fake.shape))
    port = Port(name, str(fake.dtype).removeprefix("torch."), sizes, tuple(dim_order(fake)))
    if not is_static(*fake.shape):
        port = replace(port, max_shape=tuple(limits_of(size, program)[1] for size in fake.shape))
    fields = {key: item for key, item in vars(grid).items() if key != "dtype"} if grid else {}
    return replace(port, **fields)


def as_codes(items: Sequence[Any], ports: Sequence[Port]) -> list[Any]:
    return [
        item
        if port.scale is None or not (isinstance(item, torch.Tensor) and item.is_floating_point())
        else _OPS.quantize_per_tensor(item.float(), *_arguments(port))
        for item, port in zip(items, ports, strict=True)
    ]


def as_floats(items: Sequence[Any], ports: Sequence[Port]) -> list[Any]:
    return [
        item if port.scale is None else _OPS.dequantize_per_tensor(item, *_arguments(port))
        for item, port in zip(items, ports, strict=True)
    ]


def as_stored(items: Sequence[Any], ports: Sequence[Port]) -> list[Any]:
    """With the ports' dim orders."""
    return [
        torch.empty_permuted(item.shape, port.dim_order, dtype=item.dtype).copy_(item)
        if isinstance(item, torch.Tensor)
        else item
        for item, port in zip(items, ports, strict=True)
    ]


def _arguments(port: Port) -> tuple[Any, ...]:
    return port.scale, port.zero_point, port.quant_min, port.quant_max, getattr(torch, port.dtype)
