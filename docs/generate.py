"""Write the manual's reference from docstrings, the catalog and the command line.

``make docs`` runs this, and a test fails if a page is out of date.
"""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

import et_passkit
from et_passkit.cli import app
from et_passkit.contracts import hookspecs
from et_passkit.planning.catalog import catalog
from et_passkit.planning.discovery import discover
from et_passkit.planning.target_options import options_of

MODULES = ("et_passkit", "et_passkit.calibration", "et_passkit.layout", "et_passkit.testing")
_NOTICE = "<!-- Written by docs/generate.py. Edit the source, and run make docs. -->"
_OURS = ("arm", "openvino", "qualcomm", "samsung", "xnnpack")


def pages() -> dict[str, str]:
    made = {"reference.md": _catalog(), "api.md": _api(), "commands.md": _commands()}
    return {
        name: "\n\n".join([_NOTICE, *filter(None, parts)]) + "\n" for name, parts in made.items()
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([c.replace("|", "\\|") for c in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if lines[2:] else ""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _catalog() -> Iterator[str]:
    families = _families()
    plans = {family: list(map(et_passkit.plan, targets)) for family, targets in families.items()}
    steps = [step for own in plans.values() for plan in own for step in (*plan.steps, *plan.off)]
    specs = dict(sorted({step.name: step.spec for step in steps}.items()))

    def on_for(name: str) -> Iterator[str]:
        for family, own in plans.items():
            on = [any(step.name == name for step in plan.steps) for plan in own]
            yield from [family if all(on) else f"some {family}"] * any(on)

    def stages(name: str) -> str:
        return ", ".join(
            s for s in hookspecs.STAGE_HOOKS if any((x.name, x.stage) == (name, s) for x in steps)
        )

    yield from ("# Passes, options and parts", "## Passes")
    yield "`et-passkit plan TARGET` shows a target's passes in order. A preset may turn more on."
    yield _table(
        ("Pass", "Stages", "On for", "Tunable", "Options", "Summary"),
        (
            (
                f"`{n}`",
                stages(n),
                ", ".join(on_for(n)) or "none",
                "yes" * s.tunable,
                _code(s.options),
                s.summary,
            )
            for n, s in specs.items()
        ),
    )
    yield "## Traits"
    yield "Each pass takes these words in [its option `when`](layers.md#where-each-fires)."
    takes = ((name, spec.takes["when"]) for name, spec in specs.items() if "when" in spec.takes)
    yield _table(
        ("Pass", "Traits"), ((f"`{name}`", _code(check.__self__.traits)) for name, check in takes)
    )
    for family, targets in families.items():
        found = [catalog(target) for target in targets]
        options = {name: o for one in found for name, o in options_of(one.target).items()}
        parts = {
            (kind, name): offer.part.summary
            for one in found
            for kind in ("preset", "simulator", "cost_model")
            for name, offer in one.parts.offers[kind].items()
            if offer.distribution.removeprefix("et-passkit").lstrip("-") in ("", *_OURS)
        }
        yield from (f"## {family}", f"Targets: {_code(targets)}.")
        yield _table(("Option", "Meaning"), ((f"`{n}`", o.summary) for n, o in options.items()))
        yield _table(("Part", "Kind", "Summary"), ((f"`{n}`", k, s) for (k, n), s in parts.items()))


def _families() -> dict[str, list[str]]:
    """Our targets. Arm's chips go by the first word of their names."""
    families: dict[str, list[str]] = {}
    for plugin in (plugin for plugin in discover() if plugin.name in _OURS):
        for chip in (plugin.target() or et_passkit.Target()).chips or [""]:
            family = re.sub(r"(-[um]).*", r"\1", chip) if plugin.name == "arm" else plugin.name
            families.setdefault(family, []).append(f"{plugin.name}:{chip}".rstrip(":"))
    return families


def _api() -> Iterator[str]:
    yield "# Python API"
    yield "The [engine](engine.md), with which passes are written, has a page of its own."
    yield "## Hooks"
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "et_passkit_spec"):
            yield from _described(name, hook)
    for module in map(importlib.import_module, MODULES):
        yield f"## {module.__name__}"
        for name in module.__all__:
            if _is_ours(item := getattr(module, name)) and hasattr(item, "__qualname__"):
                yield from _described(name, item)


def _described(name: str, item: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(item):
        yield from (_signature(name, item), *_prose(item))
        return
    bases = [base.__name__ for base in item.__bases__ if _is_ours(base) and base.__name__[0] != "_"]
    yield f"A subclass of {_code(bases)}." * bool(bases)
    if dataclasses.is_dataclass(item):
        yield _signature(name, item)
    yield from _prose(item)
    for own, member in vars(item).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if own[0] != "_" and inspect.isfunction(function):
            yield from (_signature(f"{name}.{own}", function), *_prose(function))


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


def _prose(item: Any) -> Iterator[str]:
    """A docstring's paragraphs, with a table for its arguments or attributes."""
    text = inspect.cleandoc(item.__doc__ or "")
    if text.startswith(f"{item.__name__}("):  # What a dataclass without one gets.
        return
    for paragraph in text.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading in ("Args:", "Attributes:", "Raises:"):
            entries = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", body, re.MULTILINE)
            rows = ((f"`{name}`", " ".join(meaning.split())) for name, meaning in entries)
            yield _table((heading.rstrip(":"), "Meaning"), rows)
        elif paragraph.startswith((">>> ", "    ")):
            yield f"```py\n{textwrap.dedent(paragraph).removeprefix('>>> ')}\n```"
        else:
            yield paragraph


def _is_ours(item: Any) -> bool:
    return getattr(item, "__module__", "").startswith("et_passkit")


def _commands() -> Iterator[str]:
    yield "# Commands"
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        yield from (f"## et-passkit {name}", inspect.cleandoc(command.help))
        rows = (
            (_code([*one.opts, *one.secondary_opts]), one.metavar or "", one.help or "")
            for one in command.params
        )
        yield _table(("Argument", "Takes", "Meaning"), rows)


if __name__ == "__main__":
    for file, page in pages().items():
        Path(__file__).with_name(file).write_text(page, encoding="utf-8")
