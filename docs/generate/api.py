"""The public names, with their signatures and docstrings."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import et_passkit.engine
from docs.generate.markdown import code, prose
from et_passkit.contracts import hookspecs

_MODULES = ("et_passkit", "et_passkit.calibration", "et_passkit.layout", "et_passkit.testing")
_TOPICS = {
    "Passes": "rewrite refusals",
    "Editing": "editor",
    "Reading a node": "ops axes sizes aliasing",
    "Reading the program": "program regions",
    "Quantized graphs": "quantization",
    "Convolutions and channels": "convolution channels",
    "Data movement": "movement",
}


def engine() -> Iterator[str]:
    yield "# Engine"
    yield (
        "Import these from `et_passkit.engine`. They serve the ATen graph before quantization, and "
        "the edge graph after it. [A first plugin](first-plugin.md) walks through a pass."
    )
    items = {name: getattr(et_passkit.engine, name) for name in et_passkit.engine.__all__}
    for topic, files in _TOPICS.items():
        yield f"## {topic}"
        for name, item in items.items():
            if _is_ours(item) and item.__module__.rpartition(".")[2] in files.split():
                yield from _described(name, item)
    yield "### MOVEMENTS"
    yield "The `op_name`s that only choose elements by position:"
    yield code(sorted(items["MOVEMENTS"]))


def host() -> Iterator[str]:
    yield "# Python API"
    yield "The [engine](engine.md), with which passes are written, has a page of its own."
    yield "## Hooks"
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "et_passkit_spec"):
            yield from _described(name, hook)
    for module in map(importlib.import_module, _MODULES):
        yield f"## {module.__name__}"
        for name in module.__all__:
            if _is_ours(item := getattr(module, name)) and hasattr(item, "__qualname__"):
                yield from _described(name, item)


def _described(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(item):
        yield from (_signature(name, item), *prose(item))
        return
    bases = [base.__name__ for base in item.__bases__ if _is_ours(base) and base.__name__[0] != "_"]
    yield f"A subclass of {code(bases)}." * bool(bases)
    if dataclasses.is_dataclass(item) and all(f.name[0] != "_" for f in dataclasses.fields(item)):
        yield _signature(name, item)
    yield from prose(item)
    for own, member in vars(item).items():
        getter = member.func if isinstance(member, functools.cached_property) else None
        getter = getter or getattr(member, "fget", None)
        function = getter or getattr(member, "__func__", member)
        if own[0] != "_" and inspect.isfunction(function):
            yield (
                _attribute(f"{name}.{own}", getter)
                if getter
                else _signature(f"{name}.{own}", function)
            )
            yield from prose(function)


def _attribute(name: str, getter: Any) -> str:
    return f"```py\n{name}: {inspect.signature(getter).return_annotation}\n```"


def _signature(name: str, item: Any) -> str:
    """With annotations as they are written."""
    signature, words = inspect.signature(item), list[str]()
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(w[0] == "*" for w in words):
            words.append("*")
        word = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}.get(
            parameter.kind.name, ""
        ) + parameter.name
        word += f": {parameter.annotation}" * isinstance(parameter.annotation, str)
        if parameter.default is not parameter.empty:
            default = repr(parameter.default)
            word += f" = {'...' if '<' in default else default}"
        words += [word] * (parameter.name not in ("self", "cls"))
    result = signature.return_annotation
    ending = f" -> {result}" * (isinstance(result, str) and not inspect.isclass(item))
    text = f"{name}({', '.join(words)}){ending}"
    return "```py\n" + textwrap.fill(text, 100, subsequent_indent="    ") + "\n```"


def _is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").startswith("et_passkit")
