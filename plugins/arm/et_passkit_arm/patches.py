"""All that the plugin wraps of ExecuTorch's and Vela's, or imports from a private module."""

from et_passkit import Internal

_ARM = "executorch.backends.arm"
_MANAGER = f"{_ARM}._passes.arm_pass_manager"
_TO_TOSA = f"{_ARM}.tosa.backend:TOSABackend.preprocess"
_TO_VELA = f"{_ARM}.ethosu:EthosUBackend.preprocess"
_SEAMS = "The seams lie there, and the public insertions would reach every thread's lowering"
_AUDIT = "The audit puts checkpoints between passes, and the manager has no callback"

INSERT_PASSES = Internal(
    f"{_MANAGER}:ArmPassManager._configure_pass_insertions",
    _SEAMS,
    parameters="self exported_program",
    within=_TO_TOSA,
)
FIRST_PASS = Internal(f"{_ARM}._passes:NormalizeDelegateIOLayoutPass", _SEAMS)
LAST_PASS = Internal(f"{_ARM}._passes:EnsureUniqueOutputNodesPass", _SEAMS)
RUN_ON_PROGRAM = Internal(
    f"{_MANAGER}:ArmPassManager._transform",
    _AUDIT,
    parameters="self exported_program graph_module",
    within=_TO_TOSA,
)
MODULE_MANAGER = Internal(
    f"{_MANAGER}:GraphModulePassManager",
    _AUDIT,
    parameters="passes",
    within=f"{_MANAGER}:ArmPassManager.transform_for_annotation_pipeline",
)
BACKEND_PASSES = Internal(
    f"{_MANAGER}:ArmPassManager.transform_to_backend_pipeline",
    "Cycles are traced to its nodes, and a trial must skip it; preprocess allows neither",
    parameters="self exported_program graph_module",
    within=_TO_TOSA,
)
COMPILE = Internal(
    f"{_ARM}.ethosu:EthosUBackend._compile_tosa_flatbuffer",
    "We need the TOSA graph to simulate and Vela's figures, and the backend drops both",
    parameters="tosa_flatbuffer compile_spec",
    within=_TO_VELA,
)
CONVERT = Internal(
    f"{_ARM}.vgf:VgfBackend._compile_tosa_flatbuffer",
    "We need the TOSA graph to simulate, and the backend drops it",
    parameters="tosa_flatbuffer compile_spec",
    within=f"{_ARM}.vgf:VgfBackend.preprocess",
)
QUANT_ARGS = Internal(
    f"{_ARM}._passes.quant_args:QuantArgs",
    "The serialiser reads zero points from this class, which has no public name",
)
OPERATORS = Internal("executorch.exir.dialects._ops:ops", "TOSA's operators have no public name")
VELA_MAIN = Internal(
    "ethosu.vela.vela:main",
    "Vela must get the user's config, whose path the backend would store and split at spaces",
    parameters="argv",
    within=_TO_VELA,
)
VELA_PROCESS = Internal(
    "ethosu.vela.vela:process_regor",
    "A trial needs the compiler's settings, and Vela reads its flags only to compile a file",
    parameters="arch input_name accelerator system_config options",
)
VELA_CONFIG = Internal(
    "ethosu.vela.vela:get_compiler_config",
    "The profile needs cycles by operator, and Vela's flag for those prints a table",
)
VELA_SUMMARY = Internal(
    "ethosu.vela.stats_writer:print_regor_performance_metrics",
    "The estimate is read there, since Vela returns none of its figures",
    parameters="arch report model_name csv_filename opt_database",
)
_DILATION = (
    "Cortex-M's reference kernels convolve integers, which PyTorch cannot do with a dilation"
)
CONV2D = Internal("torch.nn.functional:conv2d", _DILATION, may_be_idle=True)
CONV_TRANSPOSE2D = Internal("torch.nn.functional:conv_transpose2d", _DILATION, may_be_idle=True)
BMM_SHAPE = Internal(
    "torch._meta_registrations:common_meta_baddbmm_bmm",
    "Cortex-M's passes trace a product of int8 and int32, and no option lets that through",
    parameters="batch1 batch2",
    may_be_idle=True,
)
