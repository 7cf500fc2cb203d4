"""OpenVINO's stock partitioner, for the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from executorch.backends.openvino import OpenvinoPartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.fx import Node

from et_passkit import Toolchain
from et_passkit.engine import is_tensor, op_name, operand, plain_order, value
from et_passkit_openvino import patches
from et_passkit_openvino.toolchain import presets


class OpenVino(Toolchain):
    folds_weights = False  # The backend takes no folded weight without openvino.expand_dequantize.

    def session(self) -> AbstractContextManager[Any]:
        def refuse(check: Callable[..., bool], support: Any, modules: Any, node: Node) -> bool:
            return check(support, modules, node) and not _misreading(node)

        return patches.IS_NODE_SUPPORTED.wrapped(refuse)

    def partitioner(self, quantized: bool) -> OpenvinoPartitioner:
        return OpenvinoPartitioner([CompileSpec("device", b"CPU")])

    def quantizer(self) -> Any:
        return presets.Int8(self.context, lambda node: True)

    def refusals(self, refused: Callable[[Node, str], None]) -> AbstractContextManager[Any]:
        def listen(check: Callable[..., bool], support: Any, modules: Any, node: Node) -> bool:
            is_supported = check(support, modules, node)
            if not is_supported and node.op == "call_function":
                name = getattr(node.target, "__name__", "")
                on_booleans = " on booleans" * (name in support.bool_unsupported_ops)
                refused(node, f"OpenVINO does not convert {name}{on_booleans}")
            elif is_supported and (reason := _misreading(node)):
                refused(node, reason)
            return is_supported

        return patches.IS_NODE_SUPPORTED.wrapped(listen)


def _misreading(node: Node) -> str | None:
    """How the backend would go wrong on a node that its partitioner takes."""
    tensors = (value(one) for one in (node, *node.all_input_nodes) if is_tensor(one))
    if any(plain_order(x) != tuple(range(x.dim())) for x in tensors):
        return "OpenVINO would take its channels-last tensor for a row-major one"
    # It rounds in a quantize, keeps the result in float, and drops the dequantize.
    takes_codes = op_name(node) == "dequantize" and op_name(operand(node)) != "quantize"
    gives_codes = op_name(node) == "quantize" and set(map(op_name, node.users)) != {"dequantize"}
    return "OpenVINO neither takes nor gives codes" if takes_codes or gives_codes else None
