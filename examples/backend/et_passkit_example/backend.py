"""Serialise a delegate node by node. The passes have left nothing to think about."""

import json
from typing import Any

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from torch.export import ExportedProgram
from torch.fx import Node

import et_passkit
from et_passkit.engine import Convolution, Program, arguments, op_name, operand
from et_passkit_example.passes import RULES, bounds


class ExampleBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: list[Any]) -> PreprocessResult:
        program = Program(et_passkit.plan("example").preprocess(edge_program))
        nodes = [node for node in program.graph.nodes if node.op != "output"]
        serialised = {
            "steps": [{"name": node.name, **_step(node, program)} for node in nodes],
            "outputs": [node.name for node in program.outputs()],
        }
        return PreprocessResult(json.dumps(serialised).encode())


def _step(node: Node, program: Program) -> dict[str, Any]:
    name = op_name(node)
    if name == "placeholder":
        weight = program.constant(node)
        if weight is None:
            return {"op": "input"}
        return {"op": "constant", "data": weight.permute(RULES.order(node)).tolist()}
    if conv := Convolution.at(node):
        reads = [source.name for source in (conv.input, conv.weight, conv.bias) if source]
        clamp = node.meta.get("activation", (None, None))
        return {
            "op": "conv",
            "reads": reads,
            "stride": conv.stride,
            "pad": conv.padding,
            "clamp": clamp,
        }
    if name == "cat":
        reads = [source.name for source in arguments(node)["tensors"]]
        return {
            "op": "concat",
            "reads": reads,
            "axis": RULES.stored_axis(node, arguments(node)["dim"]),
        }
    if name == "add":
        return {"op": "add", "reads": [operand(node, position).name for position in (0, 1)]}
    reads = [operand(node).name]
    if clamp := bounds(node):
        return {"op": "clamp", "reads": reads, "clamp": clamp}
    if name != "view" and RULES.moves_bytes(node):
        return {"op": "transpose", "reads": reads, "axes": RULES.stored_permutation(node)}
    return {"op": "reshape", "reads": reads, "shape": RULES.stored_shape(node)}
