"""Read and adjust the options inside the backend's compile specs."""

from __future__ import annotations

from typing import Any

from executorch.backends.qualcomm.partition.utils import generate_qnn_executorch_option
from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchLogLevel
from executorch.backends.qualcomm.serialization.qc_schema_serialize import (
    flatbuffer_to_option,
    option_to_flatbuffer,
)
from executorch.backends.qualcomm.utils.constants import QCOM_QNN_COMPILE_SPEC
from executorch.exir.backend.compile_spec_schema import CompileSpec


def chip_of(partitioner: Any) -> str | None:
    soc = _options(partitioner.compiler_specs_snapshot).soc_info.soc_model
    return soc.name.lower() if soc else None


def with_info_log(specs: list[CompileSpec]) -> list[CompileSpec]:
    options = _options(specs)
    options.log_level = max(options.log_level, QnnExecuTorchLogLevel.kLogLevelInfo)
    return [CompileSpec(QCOM_QNN_COMPILE_SPEC, option_to_flatbuffer(options))]


def _options(specs: list[CompileSpec]) -> Any:
    return flatbuffer_to_option(generate_qnn_executorch_option(specs))
