"""How to run the graphs that ExecuTorch's own Arm passes make, for specs that ship such a pass."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.tosa.specification import TosaLoweringContext
from torch.fx import Node

from et_passkit.engine import op_name


def lowering_context(spec: str = "TOSA-1.0+INT+FP") -> AbstractContextManager[Any]:
    """For ``PassSpec.context``: Arm's passes and operators ask it which profile they lower to."""
    return TosaLoweringContext(TosaSpecification.create_from_string(spec))


def kernel(node: Node, args: Any, kwargs: Any) -> Any:
    """For ``PassSpec.kernel``: a node whose q/dq were folded into its annotations."""
    inputs, outputs = (node.meta.get(key) or {} for key in ("input_qparams", "output_qparams"))
    if not (inputs or outputs) or op_name(node) in ("quantize", "dequantize"):
        return NotImplemented
    args = [_dequantized(item, inputs.get(position)) for position, item in enumerate(args)]
    if outputs and "dtype" in kwargs:  # The fold has set it to the type of the codes.
        kwargs = {**kwargs, "dtype": torch.float32}
    call: Any = node.target
    result = call(*args, **kwargs)
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    return outputs[0].quantize_value(result) if outputs and is_float else result


def _dequantized(item: Any, qparams: Any) -> Any:
    if qparams is not None and isinstance(item, list | tuple):
        return [_dequantized(part, qparams) for part in item]
    is_codes = isinstance(item, torch.Tensor) and not item.is_floating_point()
    return qparams.dequantize_value(item) if qparams is not None and is_codes else item
