"""Trace a node back to a line of the user's model."""

from __future__ import annotations

import functools
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch.fx import Node

from et_passkit.reporting.records import Location

_FRAME = re.compile(
    r'File "(?P<file>[^\n]+)", line (?P<line>\d+), in [^\n]*(?:\n {4}(?P<code>.*))?'
)
# fx's own code, and the frames that a backend's passes add to their nodes. Its tests hold models.
_GENERATED = re.compile(r"^<eval_with_key>|[/\\]executorch[/\\](backends|exir)[/\\](?!.*test)")
_TORCH = Path(torch.__file__).parent


def locate(node: Node) -> Location | None:
    found = _innermost_user_frame(node.meta.get("stack_trace") or "")
    layers = node.meta.get("nn_module_stack")
    if found and layers and _is_torch(found.file):
        return replace(found, layer=next(reversed(layers.values()))[0])
    return found


def module_call(node: Node) -> tuple[str, str]:
    """The innermost module: a key that tells its calls apart, and its path."""
    key, (path, _) = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).items()))
    return key, path


@functools.lru_cache(maxsize=4096)
def _innermost_user_frame(stack_trace: str) -> Location | None:
    frames = [
        Location(frame["file"], int(frame["line"]), (frame["code"] or "").strip())
        for frame in _FRAME.finditer(stack_trace)
        if not _GENERATED.search(frame["file"])
    ]
    users = [frame for frame in frames if not _is_torch(frame.file)]
    return next(reversed(users or frames), None)


@functools.cache
def _is_torch(name: str) -> bool:
    file = Path(name)
    # A saved program may come from another installation.
    return (
        file.is_relative_to(_TORCH)
        or file.parts[:1] == ("torch",)
        or ("site-packages/torch/" in file.as_posix())
    )
