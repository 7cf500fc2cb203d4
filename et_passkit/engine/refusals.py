"""How a pass declines a near match, with a reason."""

from __future__ import annotations

from torch.fx import Node


class Refusal(Exception):
    """A near match is left alone. The message is the reason, and becomes a remark."""


class ProtectedNodeError(Exception):
    """An edit would erase or copy a node whose annotation another plugin protects."""

    anchor: str | None = None
    """The name of the node at which the rewrite had matched."""

    def __init__(self, node: Node, key: str) -> None:
        super().__init__(f"{node.name} has the protected annotation {key!r}")


def require(condition: object, reason: str) -> None:
    """Refuse the match unless the condition holds. ``reason`` says what is wrong."""
    if not condition:
        raise Refusal(reason)
