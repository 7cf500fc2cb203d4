"""All that the plugin wraps of ExecuTorch's, or imports from a private module."""

from et_passkit import Internal

_BACKEND = "executorch.backends.xnnpack"
_PREPROCESS = f"{_BACKEND}.xnnpack_preprocess:XnnpackBackend.preprocess"

TRANSFORM = Internal(
    f"{_BACKEND}._passes:XNNPACKPassManager.transform",
    "The seams 'edge' and 'stored' lie around it, and preprocess takes no passes from outside",
    parameters="self",
    within=_PREPROCESS,
)
RUN_ONE_PASS = Internal(
    f"{_BACKEND}._passes:_transform",
    "The audit looks before and after each pass, and the manager has no callback",
    parameters="self passes",
    within=_PREPROCESS,
)
CONVERT_SCALARS = Internal(
    f"{_BACKEND}.quantizer.xnnpack_quantizer:_convert_scalars_to_attrs",
    "The audit checks the quantizer's one pass, which no manager runs",
    parameters="model",
    within=f"{_BACKEND}.quantizer.xnnpack_quantizer:XNNPACKQuantizer.transform_for_annotation",
)
ACTIVATION_KEY = Internal(
    f"{_BACKEND}._passes:FuseActivationPass.FUSED_ACTIVATION_TAG",
    "The audit applies a fused clamp, whose key has no public name",
)
CHANNELS_LAST_KEY = Internal(
    f"{_BACKEND}._passes:ChannelsLastTaggedReshapePass.XNN_NHWC_NODE",
    "xnnpack.cancel_transposes reads and sets how a tensor is stored, whose key has no public name",
)
EMBEDDING_BYTE = Internal(
    "executorch.exir.passes._quant_patterns_and_replacements:embedding_byte",
    "Only importing this module defines the operator that xnnpack.fuse_embedding makes",
)
EXTRACT_NAMED_DATA = Internal(
    "executorch.exir._serialize._program:_extract_named_data",
    "A tied weight is dropped from the delegate's data there, which ExecuTorch stores apart",
    parameters="program segments",
    may_be_idle=True,
)
TO_FLATBUFFER = Internal(
    "executorch.exir._serialize._program:_program_to_flatbuffer",
    "A tied weight's segment is pointed at the CPU's copy there, once the offsets are known",
    parameters="program",
)
THREAD_COUNT = Internal(
    "executorch.extension.pybindings.portable_lib:_threadpool_get_thread_count",
    "The cost model puts the runtime's threads back as they were, and has no public way to ask",
)
SET_THREADS = Internal(
    "executorch.extension.pybindings.portable_lib:_unsafe_reset_threadpool",
    "The cost model times one thread, and the runtime has no public setting for that",
)
