"""The functions of ExecuTorch's OpenVINO backend that this plugin wraps."""

from et_passkit import Internal
from et_passkit_openvino import stack  # noqa: F401  Before an entry imports OpenVINO.

IS_NODE_SUPPORTED = Internal(
    "executorch.backends.openvino.partitioner:OpenvinoOperatorsSupport.is_node_supported",
    "The report says why an operator stays on the CPU, and the partitioner only prints that",
    parameters="self _ node",
    may_be_idle=True,
)
