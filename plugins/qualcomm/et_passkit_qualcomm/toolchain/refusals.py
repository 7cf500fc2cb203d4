"""Why QNN's partitioner refuses an operator. It only logs that, so its own tables are asked."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.partition import common_defs
from torch.fx import Node


def reason_for(node: Node, support: Any) -> str:
    """``support`` is the ``QnnOperatorSupport`` that refused the node."""
    name = getattr(node.target, "__name__", "")
    if node.name in support.skip_node_id_set or name in support.skip_node_op_set:
        return "the partitioner was told to skip it"
    if node.target in common_defs.not_supported_operator:
        return f"the backend lists {name} as not supported"
    if node.target in common_defs.to_be_implemented_operator:
        return f"the backend lists {name} as not yet implemented"
    if name not in support.node_visitors:
        return f"the backend has no builder for {name}"
    return "the backend or HTP's validator refused these shapes, dtypes or scales; see QNN's log"
