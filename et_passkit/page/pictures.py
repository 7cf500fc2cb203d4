"""Lay out a few nodes as boxes and arrows, top to bottom."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from et_passkit.reporting.records import NodeView

WIDTH, HEIGHT, _GAP = 176, 38, 16  # In pixels, for two lines of the page's 11-pixel monospace.
_LONGEST_LABEL = 25  # As many characters as fit in WIDTH.
_MOST_NODES = 14  # A chain of so many fills a laptop's screen.


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    label: str
    caption: str
    tooltip: str
    changed: bool


@dataclass(frozen=True)
class Picture:
    width: float
    height: float
    boxes: list[Box]
    arrows: list[str]
    left_out: int
    box_size: tuple[int, int] = (WIDTH, HEIGHT)


def draw(nodes: Sequence[NodeView]) -> Picture:
    """The first nodes, and in grey the values that they read from elsewhere."""
    names = {node.name for node in nodes[:_MOST_NODES]}
    shown = {node.name: _with_few_inputs(node, names) for node in nodes[:_MOST_NODES]}
    depth: dict[str, int] = {}
    for node in shown.values():
        depth[node.name] = 1 + max(
            (depth[name] for name in node.inputs if name in depth), default=0
        )
        depth |= {name: depth[node.name] - 1 for name in node.inputs if name not in depth}
    rows: list[list[str]] = [[] for _ in range(max(depth.values(), default=0) + 1)]
    for name, level in depth.items():
        rows[level].append(name)

    width = max(map(len, rows)) * (WIDTH + _GAP)
    boxes = {}
    for level, row in enumerate(rows):
        for column, name in enumerate(row):
            x = (width + _GAP) / 2 + (column - len(row) / 2) * (WIDTH + _GAP)
            found = shown.get(name)
            texts = (
                (found.operator, found.type.replace(" ", ""), str(found))
                if found
                else (name, "", name)
            )
            y = 1 + level * (HEIGHT + _GAP)
            boxes[name] = Box(x, y, _short(texts[0]), _short(texts[1]), texts[2], bool(found))
    arrows = [_arrow(boxes[source], boxes[n.name]) for n in shown.values() for source in n.inputs]
    height = len(rows) * (HEIGHT + _GAP) - _GAP + 2
    return Picture(width, height, list(boxes.values()), arrows, len(nodes) - len(shown))


def _with_few_inputs(node: NodeView, shown: set[str]) -> NodeView:
    """Operands after the first that come from elsewhere, mostly weights, share one box."""
    others = [name for name in node.inputs[1:] if name not in shown]
    kept = [name for name in node.inputs if name not in others]
    return replace(node, inputs=(*kept, ", ".join(others)) if others else node.inputs)


def _arrow(start: Box, end: Box) -> str:
    x1, y1, x2, y2 = start.x + WIDTH / 2, start.y + HEIGHT, end.x + WIDTH / 2, end.y
    # An arrow that skips rows swings out, so that it does not hide behind their boxes.
    swing = 0.8 * WIDTH if y2 - y1 > 2 * _GAP else 0
    middle = (y1 + y2) / 2
    first, second = (y1, y2) if swing else (middle, middle)
    return f"M{x1:g},{y1:g} C{x1 + swing:g},{first:g} {x2 + swing:g},{second:g} {x2:g},{y2:g}"


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"
