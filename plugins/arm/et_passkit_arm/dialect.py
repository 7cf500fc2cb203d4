"""How to run the graphs that ExecuTorch's own Arm passes make, for specs that ship such a pass."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from executorch.backends.arm.tosa import TosaSpecification
from executorch.backends.arm.tosa.specification import TosaLoweringContext
from torch.fx import Node

from et_passkit.engine import MOVEMENTS, op_name, value
from et_passkit_arm import tosa_kernels

_ON_ANY_CODES = MOVEMENTS | {"max_pool2d", "max_pool2d_with_indices"}
_ON_INT32 = frozenset("abs add sub mul sum maximum minimum eq ge gt le lt".split())


def lowering_context(spec: str = "TOSA-1.0+INT+FP") -> AbstractContextManager[Any]:
    """For ``PassSpec.context``: Arm's passes and operators ask it which profile they lower to."""
    return TosaLoweringContext(TosaSpecification.create_from_string(spec))


def kernel(node: Node, args: Any, kwargs: Any) -> Any:
    """For ``PassSpec.kernel``: a TOSA operator, or a node whose q/dq are now its annotations."""
    inputs, outputs = (node.meta.get(key) or {} for key in ("input_qparams", "output_qparams"))
    namespace, _, name = op_name(node).rpartition(".")
    if namespace == "tosa":
        found = _in_type_of(node, _tosa(name, args, kwargs, inputs))
        return (
            found.contiguous() if isinstance(found, torch.Tensor) else found
        )  # TOSA has no strides.
    if not (inputs or outputs) or name in ("quantize", "dequantize") or _is_on_codes(node, args):
        return NotImplemented
    args = [_dequantized(item, inputs.get(position)) for position, item in enumerate(args)]
    if outputs and "dtype" in kwargs:  # The fold has set it to the type of the codes.
        kwargs = {**kwargs, "dtype": torch.float32}
    call: Any = node.target
    result = call(*args, **kwargs)
    is_float = isinstance(result, torch.Tensor) and result.is_floating_point()
    return outputs[0].quantize_value(result) if outputs and is_float else result


def _tosa(name: str, args: Any, kwargs: Any, qparams: Any) -> Any:
    kwargs = {key: item for key, item in kwargs.items() if key != "nan_mode"}
    if name in tosa_kernels.PRODUCTS:
        factors = [
            args[k].double() - (_zero_point(qparams[k]) if k in qparams else 0) for k in (0, 1)
        ]
        return tosa_kernels.PRODUCTS[name](*factors, *args[2:], **kwargs)
    if name not in tosa_kernels.OTHERS:
        raise NotImplementedError(f"TOSA's {name}")
    return tosa_kernels.OTHERS[name](*args, **kwargs)


def _zero_point(qparams: Any) -> int:
    """TOSA has one for a tensor. Weights with a scale for each channel are symmetric."""
    return qparams.zp[0] if qparams.per_channel else qparams.zp


def _in_type_of(node: Node, result: Any) -> Any:
    if not isinstance(result, torch.Tensor) or result.dtype == (dtype := value(node).dtype):
        return result
    if dtype.is_floating_point or dtype == torch.bool:
        return result.to(dtype)
    limits = torch.iinfo(dtype)
    return result.double().round().clamp(limits.min, limits.max).to(dtype)


def _is_on_codes(node: Node, args: Any) -> bool:
    """Whether the serialiser ignores the annotations, which later passes copy without care."""
    first = args[0] if args and isinstance(args[0], torch.Tensor) else None
    is_rescaled = first is not None and first.dtype == torch.int32
    return op_name(node) in _ON_ANY_CODES or (is_rescaled and op_name(node) in _ON_INT32)


def _dequantized(item: Any, qparams: Any) -> Any:
    if qparams is not None and isinstance(item, list | tuple):
        return [_dequantized(part, qparams) for part in item]
    is_codes = isinstance(item, torch.Tensor) and not item.is_floating_point()
    return qparams.dequantize_value(item) if qparams is not None and is_codes else item
