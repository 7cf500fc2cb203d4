"""Integer inputs and outputs, in the only form that the backend takes: floats with a tag."""

from __future__ import annotations

from typing import Any

import torch
from executorch.backends.qualcomm.utils.constants import QCOM_QUANTIZED_IO
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram
from torch.fx import Node

from et_passkit import PasskitError
from et_passkit.engine import Program, op_name, operand, value
from et_passkit_qualcomm import patches

_DELEGATE = "executorch_call_delegate"
_EDGE = patches.OPERATORS.load().edge
_OPS, _CAST = _EDGE.quantized_decomposed, _EDGE.aten._to_copy.default  # noqa: SLF001


class IntegerEdges(ExportedProgramPassBase):
    """Run it before the backend's passes and again after them, and `restore` after lowering."""

    def __init__(self) -> None:
        self._inputs: dict[int, torch.dtype] = {}
        self._outputs: dict[int, torch.dtype] = {}
        self._has_run = False

    def call(self, exported_program: ExportedProgram) -> ExportedProgramPassResult:
        program = Program(exported_program)
        if self._has_run:
            for node, dtype in self._edges(program):
                node.meta[QCOM_QUANTIZED_IO] = dtype
        else:
            self._disguise(program)
        self._has_run = True
        return ExportedProgramPassResult(exported_program, bool(self._inputs or self._outputs))

    def restore(self, lowered: ExportedProgram) -> None:
        for node, dtype in self._edges(Program(lowered)):
            is_input = node.op == "placeholder"
            calls = list(node.users) if is_input else node.all_input_nodes
            if any(op_name(call) != _DELEGATE for call in calls) or (
                not is_input and len(node.users) > 1
            ):
                raise PasskitError(
                    f"Integer buffers must lead straight to the HTP, and {node.name} is used on "
                    "the CPU. Move that step out of the model, or leave out quantized_io."
                )
            node.meta["val"] = _cast(node, dtype)
            for call in calls:
                _retype(call, node, dtype)

    def _edges(self, program: Program) -> list[tuple[Node, torch.dtype]]:
        sides = (program.user_inputs(), self._inputs), (program.outputs(), self._outputs)
        return [(nodes[place], dtype) for nodes, dtypes in sides for place, dtype in dtypes.items()]

    def _disguise(self, program: Program) -> None:
        graph, returned = program.graph, program.outputs()
        for place, node in enumerate(program.user_inputs()):
            readers = list(node.users)
            if readers and all(op_name(reader) == "dequantize" for reader in readers):
                self._inputs[place] = _stored_type(node)
                with graph.inserting_before(min(readers)):
                    codes = _added(_OPS.quantize_per_tensor.default, node, readers[0], value(node))
                for reader in readers:
                    reader.replace_input_with(node, codes)
                node.meta["val"] = _cast(node, torch.float32)
        for place, node in enumerate(returned):
            if isinstance(node, Node) and op_name(node) == "quantize":
                self._outputs[place], floats = _stored_type(node), value(operand(node))
                with graph.inserting_before(graph.output_node()):
                    returned[place] = _added(_OPS.dequantize_per_tensor.default, node, node, floats)
                program.source.graph_signature.output_specs[place].arg.name = returned[place].name
        graph.output_node().args = (tuple(returned),)


def _retype(call: Node, edge: Node, dtype: torch.dtype) -> None:
    """Serialising takes a delegate's types from a run of the graph that it was made from."""
    inner = Program(getattr(call.graph.owning_module, str(operand(call).target)).original_module)
    if edge.op == "placeholder":
        source = inner.user_inputs()[call.args[1:].index(edge)]
        readers, wanted = list(source.users), torch.float32
        source.meta["val"] = _cast(source, dtype)
    else:
        index: Any = edge.args[1]
        source, readers, wanted = inner.outputs()[index], [inner.graph.output_node()], dtype
        call.meta["val"] = (*value(call)[:index], value(edge), *value(call)[index + 1 :])
    with inner.graph.inserting_before(min(readers)):
        cast = inner.graph.call_function(_CAST, (source,), {"dtype": wanted})
    cast.meta["val"] = _cast(source, wanted)
    for reader in readers:
        reader.replace_input_with(source, cast)
    if edge.op != "placeholder":
        inner.source.graph_signature.output_specs[index].arg.name = cast.name
    inner.module.recompile()


def _added(op: Any, source: Node, like: Node, fake: torch.Tensor) -> Node:
    node = source.graph.call_function(op, (source, *like.args[1:]))
    node.meta = {**like.meta, "val": fake}
    return node


def _cast(node: Node, dtype: torch.dtype) -> torch.Tensor:
    with value(node).fake_mode:
        return value(node).to(dtype)


def _stored_type(codes: Node) -> torch.dtype:
    """The quantizer keeps 16-bit codes in 32 bits, and the HTP does not."""
    return torch.uint16 if value(codes).dtype == torch.int32 else value(codes).dtype
