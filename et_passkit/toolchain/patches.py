"""The functions of ExecuTorch's that the host wraps for every backend."""

from et_passkit.contracts.internal import Internal

REPORT_REJECT = Internal(
    "executorch.exir.backend.utils:WhyNoPartitionReporter.report_reject",
    "The report says why an operator stays on the CPU, and partitioners only log that",
    parameters="self node reason",
    may_be_idle=True,
)
CHECK_DTYPES = Internal(
    "executorch.exir.verification.verifier:_check_tensor_args_matching_op_allowed_dtype",
    "It takes the length of a split's first part, which fixes a dynamic batch",
    parameters="gm",
    may_be_idle=True,
)
