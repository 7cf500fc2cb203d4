"""Choose the nodes that the NPU takes."""

from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from et_passkit import PassesMixin
from et_passkit.engine import Convolution, arguments, is_static, is_tensor, op_name, shape
from et_passkit_example.backend import ExampleBackend


class ExamplePartitioner(PassesMixin, Partitioner):
    passkit_target = "example"

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        support = create_op_support(lambda modules, node: _is_supported(node))
        module = exported_program.graph_module
        finder = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
        tags = {}
        for partition in finder.propose_partitions():
            tags[tag := f"example_{partition.id}"] = DelegationSpec(ExampleBackend.__name__, [])
            for node in partition.nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)


def _is_supported(node: Node) -> bool:
    if not is_tensor(node) or not is_static(*shape(node)):
        return False
    if conv := Convolution.at(node):
        return conv.dilation == (1, 1) and conv.groups == 1 and not conv.transposed
    if op_name(node) == "add":
        return arguments(node)["alpha"] == 1 and is_tensor(arguments(node)["other"])
    return op_name(node) in ("relu", "hardtanh", "cat", "view", "permute")
