"""All that the plugin wraps of ExecuTorch's, or imports from a private module."""

from et_passkit import Internal

_QNN = "executorch.backends.qualcomm"
_MANAGER = f"{_QNN}._passes.qnn_pass_manager"
_BUILD = f"{_QNN}.qnn_preprocess:QnnBackend._build_op_wrappers"
_AUDIT = "The audit puts checkpoints between passes, and the manager has no callback"

MANAGER_FOR = Internal(
    f"{_MANAGER}:get_qnn_pass_manager_cls",
    "Our passes run between the backend's two pipelines, which its public function runs as one",
    parameters="backend_type",
)
PREPROCESS_PASSES = Internal(
    f"{_MANAGER}:QnnPassManager.transform_for_preprocess_pipeline",
    "The seam 'edge' lies there and the audit needs its program; preprocess takes no passes",
    parameters="self exported_program",
    within=_BUILD,
)
EXPORT_PASSES = Internal(
    f"{_MANAGER}:QnnPassManager.transform_for_export_pipeline",
    _AUDIT,
    parameters="self exported_program",
    may_be_idle=True,
)
EDGE_PASSES = Internal(
    f"{_MANAGER}:QnnPassManager.get_to_edge_transform_passes", _AUDIT, may_be_idle=True
)
RUN_PASSES = Internal(
    f"{_MANAGER}:QnnPassManager._transform", _AUDIT, parameters="self graph_module", within=_BUILD
)
KEEPS_WHOLE = Internal(
    f"{_QNN}.partition.qnn_partitioner:filter_fn",
    "What is skipped or left in float must be decomposed for the CPU, and no option says so",
    parameters="node",
    may_be_idle=True,
)
IS_SUPPORTED = Internal(
    f"{_QNN}.partition.qnn_partitioner:QnnOperatorSupport.is_node_supported",
    "The report says why an operator stays on the CPU, and the partitioner only prints that",
    parameters="self _ node",
    within=f"{_QNN}.partition.qnn_partitioner:QnnPartitioner.partition",
)
DROPS_COPY = Internal(
    f"{_QNN}._passes.remove_redundancy:RemoveRedundancy._default_condition",
    "A channels-last input or output needs its copy, and the backend drops every clone",
    parameters="self",
    may_be_idle=True,
)
OPERATORS = Internal("executorch.exir.dialects._ops:ops", "Edge operators have no public name")
KEPT_GRAPHS = Internal(
    PREPROCESS_PASSES.address,
    "Methods that share weights are compiled again together, from the graphs as they are there",
    parameters=PREPROCESS_PASSES.parameters,
    may_be_idle=True,
)
