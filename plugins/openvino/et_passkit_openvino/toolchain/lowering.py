"""OpenVINO's stock partitioner, for the CPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from executorch.backends.openvino import OpenvinoPartitioner
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.fx import Node

from et_passkit import Toolchain
from et_passkit_openvino import patches
from et_passkit_openvino.toolchain import presets


class OpenVino(Toolchain):
    folds_weights = False  # The backend takes no folded weight without openvino.expand_dequantize.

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
            return is_supported

        return patches.IS_NODE_SUPPORTED.wrapped(listen)
