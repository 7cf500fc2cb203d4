"""The mark without which Arm's partitioner leaves a node of floats to the CPU."""

from __future__ import annotations

from executorch.backends.arm.common.annotation_meta import ArmAnnotationInfo
from torch.fx import Node

from et_passkit.engine import Editor


def mark_quantized(node: Node, edit: Editor) -> None:
    mark = {ArmAnnotationInfo.CUSTOM_META_KEY: ArmAnnotationInfo(quantized=True)}
    edit.annotate(node, "custom", node.meta.get("custom", {}) | mark)
